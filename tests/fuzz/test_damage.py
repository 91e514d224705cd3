"""Seeded damage to each target's samples. `.ci/fuzz` goes on from here, guided by coverage."""

from random import Random

import pytest

from tests.fuzz.mutation import mutate
from tests.fuzz.targets import TARGETS

EXAMPLES = 120


@pytest.mark.parametrize("name", TARGETS)
def test_any_damage_is_read_or_refused(name):
    target, random = TARGETS[name], Random(name)
    for sample in target.samples:
        target.read(sample)
    for _ in range(EXAMPLES):
        data = random.choice(target.samples)
        for _ in range(random.randint(1, 3)):
            data = mutate(data, random)
        try:
            target.check(data)
        except Exception as error:
            error.add_note(f"The input was {data!r}")
            raise
