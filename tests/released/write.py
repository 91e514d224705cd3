"""Store a release's files and lists. Run it from the root of a checkout of that release:

PYTHONPATH=. python PATH/TO/tests/released/write.py
"""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import surface
from surface import HERE, HISTORY, PROMPT, TARGET, TRAINING

from mtplx_tui.recording import Recorder
from mtplxd.cli import main
from mtplxd.cli.chat.editor import _History
from mtplxd.loader import weight_cache
from mtplxd.settings import Settings
from mtplxd.training.config import TrainingConfig
from mtplxd.training.run import train_head
from tests.support.daemon import running_daemon

CONFIG = [
    *("quantize=none", "draft_top_p=0.9", "context_drafts=off"),
    *("temperature=0.5", "thinking=off", "prefix_cache_bytes=64MiB", "idle_unload_seconds=3600"),
    *("adaptive_policy=expected_value", "adaptive_ev_exploration_interval=32"),
]
MODEL = {"model": "../target", "head": "head", "quantize": "none"}
FLAGS = [f"--{name}={value}" for name, value in MODEL.items()]


def write_heads():
    main(["train-head", f"--model={MODEL['model']}", "--out=head", "--tokens=5000", "--steps=20"])

    def interrupt(stage, *_):
        if stage == "Training":
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        train_head(
            Settings(model=str(TARGET)),
            Path("training"),
            TrainingConfig(**TRAINING),
            None,
            interrupt,
        )


def write_caches(home):
    weight_cache.LEAST_BYTES = 0
    with running_daemon(**MODEL | {"quantize": "8"}, disk_cache_bytes="1MB") as running:
        reply = running.client.completion(PROMPT, max_tokens=20, temperature=0)
    for name in ("prefixes", "weights"):
        shutil.copytree(home / name, name, ignore=shutil.ignore_patterns("lock"))
    Path("cached_reply.json").write_text(json.dumps(reply["choices"][0]["text"]) + "\n")
    for message in HISTORY:
        _History(Path("chat_history")).store_string(message)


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
    with running_daemon(**MODEL | {"model": str(TARGET)}) as running:
        lists = {part.__name__: set(part(running)) for part in surface.OF_A_DAEMON}
    lists |= {part.__name__: set(part()) for part in surface.ALONE}
    (HERE / "lists").mkdir(exist_ok=True)
    for name, lines in lists.items():
        (HERE / "lists" / f"{name}.txt").write_text("".join(f"{x}\n" for x in sorted(lines)))


if __name__ == "__main__":
    release = HERE / subprocess.check_output(["git", "log", "-1", "--format=%h"], text=True).strip()
    release.mkdir()
    os.chdir(release)
    with tempfile.TemporaryDirectory() as home:
        os.environ["MTPLX_HOME"] = home
        write_heads()
        write_state(Path(home))
        write_caches(Path(home))
        write_lists()
        main(["settings", "--save", *CONFIG])
        shutil.copy(Path(home, "config.toml"), "config.toml")
