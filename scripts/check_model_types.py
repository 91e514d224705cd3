"""Hold a tiny model of every type in mlx-lm to its own forward pass, and list each type's path.

python scripts/check_model_types.py [--stock] [TYPE ...]
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import load_model as load_stock
from structlog.testing import capture_logs

sys.path.insert(0, str(Path(__file__).parents[1]))

from mtplxd import cpu
from mtplxd.errors import ModelError
from mtplxd.loader.inspection import inspect
from tests.support.model_types import check_type, model_types, own_logits, tiny_checkpoint


def verdict(kind, folder):
    try:
        settings = tiny_checkpoint(kind, folder)
        mx.eval(load_stock(folder)[0](mx.array([[0]])))
    except Exception as error:
        return f"not built: {error!r:.100}"
    try:
        with capture_logs() as logs:
            model, distance, varies = check_type(settings, own_logits(folder))
        told = inspect(settings.model, settings).shares_passes
    except Exception as error:
        if isinstance(error, ModelError) and "see later ones" in str(error):
            return "refused: mlx-lm's own pass is not causal"
        return f"FAILED: {error!r:.200}"
    path = model.info.path
    if not distance < 1e-3:
        return f"FAILED: {path}, and off by {distance:.2g}"
    if varies and path != "fallback" and cpu.active():
        return "FAILED: its bits depend on the pass"
    if told != (path != "fallback"):
        return f"FAILED: inspect does not say that it is {path}"
    reasons = [line["reason"] for line in logs if "share passes" in line["event"]]
    return ": ".join([path, *reasons])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--stock", action="store_true", help="MLX's operations, as on a GPU")
    args = parser.parse_args()
    if args.stock:
        cpu.active = lambda: False
    groups = defaultdict(list)
    for kind in args.types or model_types():
        with tempfile.TemporaryDirectory() as folder:
            print(kind, end=" ", file=sys.stderr, flush=True)
            groups[verdict(kind, Path(folder))].append(kind)
    for name, kinds in sorted(groups.items()):
        print(f"{name} ({len(kinds)}): {', '.join(kinds)}")
    return any(name.startswith("FAILED") for name in groups)


if __name__ == "__main__":
    sys.exit(main())
