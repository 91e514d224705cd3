"""Compute expected.json.gz with transformers on PyTorch, which the project does not depend on.

python tests/reference/make.py [CASE ...]
"""

import copy
import gzip
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from cases import CASES, SIZES
from safetensors import safe_open
from transformers import CONFIG_MAPPING, AutoConfig
from weights import COLUMNS, ROWS, TEXT, write_checkpoint

EXPECTED = Path(__file__).with_name("expected.json.gz")


def written_config(case):
    """The case's own keys and its type's sizes. Every other key is left to its default."""
    own = {key: value for key, value in case.items() if not key.startswith("+")}
    defaults = CONFIG_MAPPING[own["model_type"]]().to_dict()
    if "text_config" in own:
        own["text_config"] = written_config(own["text_config"])
    return {key: size for key, size in SIZES.items() if key in defaults} | own


def compute(case, folder):
    written = written_config(case)
    (folder / "config.json").write_text(json.dumps(written))
    config = AutoConfig.from_pretrained(folder)
    wraps = "text_config" in config.sub_configs
    auto = transformers.AutoModelForImageTextToText if wraps else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        assert auto.from_config(copy.deepcopy(config)).num_parameters() < 10**8, "not tiny"
    auto.from_config(config).save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    with safe_open(folder / "model.safetensors", "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    shapes |= case.get("+tensors", {})
    write_checkpoint(folder, written, shapes)
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([TEXT]), use_cache=False).logits[0, ROWS, COLUMNS]
    assert logits.isfinite().all()
    logits = logits.double().numpy().round(4).tolist()
    return {"written": written, "saved": saved, "shapes": shapes, "logits": logits}


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = json.loads(gzip.decompress(EXPECTED.read_bytes())) if sys.argv[1:] else {}
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            print(name, end=" ", flush=True)
            found[name] = compute(CASES[name], Path(folder))
    content = json.dumps({name: found[name] for name in CASES})
    EXPECTED.write_bytes(gzip.compress(content.encode(), mtime=0))


if __name__ == "__main__":
    main()
