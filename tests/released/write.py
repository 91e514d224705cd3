"""Write this folder's files anew: run it from the root of a checkout of the version to hold to.

PYTHONPATH=. python PATH/TO/tests/released/write.py
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import surface
from surface import FILES, HERE

from mtplx_tui.recording import Recorder
from mtplxd.cli import main
from tests.support.daemon import running_daemon
from tests.support.models import tiny_model

CONFIG = [
    *("quantize=none", "draft_top_p=0.9", "context_drafts=off"),
    *("temperature=0.5", "thinking=off", "prefix_cache_bytes=64MiB", "idle_unload_seconds=3600"),
    *("adaptive_policy=expected_value", "adaptive_ev_exploration_interval=32"),
]
MODEL = {"model": "trunk", "head": "head", "quantize": "none"}
FLAGS = [f"--{name}={value}" for name, value in MODEL.items()]


def write_checkpoints():
    tiny_model(FILES, num_hidden_layers=1, max_position_embeddings=1024, dtype=mx.float16)
    Path("model").rename("trunk")
    train = ["train-head", "--model=trunk", "--out=head", "--tokens=5000", "--steps=20"]
    subprocess.run([sys.executable, "-m", "mtplxd", *train], check=True)


def write_state(home):
    while main(["tune", *FLAGS, "--max-tokens=64", "--repeats=3"]):
        pass  # It was inconclusive.
    with running_daemon(**MODEL) as running, Recorder(Path("recording.jsonl")) as recorder:
        events = running.client.events()
        recorder.write(next(events))
        for depth in (2, None):
            running.client.completion("Hi", max_tokens=60, ignore_eos=True, draft_block_size=depth)
        for event in events:
            recorder.write(event)
            if event.type == "stats" and len(event.stats.recent_requests) == 2:
                break
    shutil.copy(*home.glob("profiles/*"), "profile.json")
    shutil.copy(*home.glob("learned/*"), "learned.json")
    with running_daemon(**MODEL) as running:
        resumed = [cost.round_seconds for cost in running.client.stats().costs]
        reply = running.client.completion("Hi", max_tokens=60, temperature=0, draft_block_size=1)
    seen = {"round_seconds": resumed, "text": reply["choices"][0]["text"], "usage": reply["usage"]}
    Path("seen.json").write_text(json.dumps(seen, indent=2) + "\n")


def write_lists():
    with running_daemon(**MODEL) as running:
        lists = {part.__name__: set(part(running)) for part in surface.OF_A_DAEMON}
    lists |= {part.__name__: set(part()) for part in surface.ALONE}
    (HERE / "lists").mkdir(exist_ok=True)
    for name, lines in lists.items():
        (HERE / "lists" / f"{name}.txt").write_text("".join(f"{x}\n" for x in sorted(lines)))


if __name__ == "__main__":
    shutil.rmtree(FILES, ignore_errors=True)
    FILES.mkdir()
    os.chdir(FILES)
    with tempfile.TemporaryDirectory() as home:
        os.environ["MTPLX_HOME"] = home
        write_checkpoints()
        write_state(Path(home))
        write_lists()
        main(["settings", "--save", *CONFIG])
        shutil.copy(Path(home, "config.toml"), "config.toml")
