"""One target under atheris: python -m tests.fuzz.guided TARGET SCRATCH [libFuzzer's flags]."""

import logging
import os
import sys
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


if __name__ == "__main__":
    name, scratch, *flags = sys.argv[1:]
    os.environ["MTPLX_HOME"] = scratch
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    corpus = Path(scratch, f"corpus-{name}")
    corpus.mkdir(parents=True, exist_ok=True)
    for index, sample in enumerate(TARGETS[name].samples):
        (corpus / f"sample-{index}").write_bytes(sample)
        TARGETS[name].check(sample)  # First use is slow, and would count against the time.
    arguments = [sys.argv[0], str(corpus), "-max_len=16384", "-timeout=20", *flags]
    atheris.Setup(arguments, TARGETS[name].check, custom_mutator=either_mutation)
    atheris.Fuzz()
