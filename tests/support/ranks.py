"""Real ranks on loopback. Run as a module, it is one rank that goes through a list of models."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_ports(count):
    with ExitStack() as held:
        taken = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


@contextmanager
def started_ranks(folder, *arguments):
    """One Python process for each list of arguments. Each has its output in `.log`."""
    hosts = folder / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(len(arguments))]))
    ranks = []
    try:
        for rank, own in enumerate(arguments):
            env = os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hosts)}
            log = folder / f"rank-{rank}.log"
            with log.open("w") as stream:
                command = [sys.executable, *map(str, own)]
                streams = {"stdout": stream, "stderr": stream}
                ranks.append(subprocess.Popen(command, env=env, cwd=ROOT, **streams))
            ranks[-1].log = log
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def replies(engine, prompt):
    """To requests that share passes, and then to one that goes on from a cached text."""
    from mtplxd.engine.request import Request, SamplingParams
    from tests.support.engines import together

    long = [(7 * index) % 251 for index in range(260)]  # more than any chunk on a CPU
    hot = SamplingParams(temperature=2.0, seed=5)  # so that even a poor drafter is often right
    requests = [
        Request("greedy", prompt, 12, draft_block_size=3, ignore_eos=True),
        Request("hot", prompt[1:], 12, hot, draft_block_size=2, ignore_eos=True),
        Request("long", long, 4, draft_block_size=2, ignore_eos=True, boundaries=[200]),
    ]
    done = [collector.result() for collector in together(engine, requests)]
    done.append(engine.run(Request("next", [*long[:200], 9, 8, 7], 4, ignore_eos=True)))
    return {
        "tokens": [each.tokens for each in done],
        "accepted": sum(sum(each.outcome.usage.accepted_by_depth) for each in done[:2]),
        "cached": done[-1].outcome.usage.prompt_tokens_details.cached_tokens,
        "weight_bytes": engine.info.weight_bytes,
    }


def placed_logits(model):
    """At positions with a repeat and a gap."""
    import mlx.core as mx

    from mtplxd.models.protocols import ForwardBatch, Span

    batch = ForwardBatch([Span(model.target.new_cache(), 3)], [2, 2, 9], mx.array([5, 60, 7]))
    return model.target.logits(model.target.forward(batch))[-1].tolist()


def run_case(settings, prompt, load):
    from mtplxd.loader.engines import create_engine
    from tests.support.scripted import fresh_controller

    found = {}

    def load_and_place(settings):
        found["placed"] = placed_logits(model := load(settings))
        return model

    options = {"make_controller": fresh_controller, "remembered_tokens": 0}
    with create_engine(settings, load=load_and_place, **options) as engine:
        return replies(engine, prompt) | found


def main(folder):
    from mtplxd.distributed import launched_rank
    from mtplxd.distributed.follower import follow
    from mtplxd.distributed.leader import Leader
    from mtplxd.settings import Settings

    for name, (values, prompt) in json.loads((folder / "cases.json").read_text()).items():
        settings = Settings(**values)
        if launched_rank():
            follow(settings)
            continue
        with Leader() as leader:
            found = run_case(settings, prompt, leader.load)
        (folder / f"{name}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
