"""The targets under atheris. `.ci/fuzz` runs this."""

import logging
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from random import Random

import atheris
import structlog

with atheris.instrument_imports(include=["mtplxd", "mtplx_tui"]):
    from tests.fuzz.mutation import mutate
    from tests.fuzz.targets import TARGETS


def either_mutation(data, most_bytes, seed):
    random = Random(seed)
    if random.random() < 0.4:
        return atheris.Mutate(data, most_bytes)
    return mutate(data, random)[:most_bytes]


def fuzz(name, seconds, scratch):
    """It ends the process."""
    corpus = Path(scratch, f"corpus-{name}")
    corpus.mkdir()
    for index, sample in enumerate(TARGETS[name].samples):
        (corpus / f"sample-{index}").write_bytes(sample)
        TARGETS[name].check(sample)  # First use is slow, and would count against the time.
    flags = ["-max_len=16384", "-timeout=20", "-verbosity=0", "-print_final_stats=1"]
    flags += [f"-max_total_time={seconds}", f"-artifact_prefix=dist/fuzz-{name}-"]
    atheris.Setup([name, str(corpus), *flags], TARGETS[name].check, custom_mutator=either_mutation)
    atheris.Fuzz()


def main(seconds, *names):
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    Path("dist").mkdir(exist_ok=True)
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MTPLX_HOME"] = scratch
        for name in names or TARGETS:
            print(f"== {name}", file=sys.stderr, flush=True)
            # Forked, because instrumenting the imports takes longer than a short run.
            run = multiprocessing.get_context("fork").Process(
                target=fuzz, args=(name, seconds, scratch)
            )
            run.start()
            run.join()
            failed += [name] * bool(run.exitcode)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
