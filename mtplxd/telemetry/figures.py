"""Acceptance and speed, worked out from raw rounds."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from mtplxd.schema.events import RoundSource
from mtplxd.schema.stats import DepthAcceptance, Speed
from mtplxd.schema.usage import Timings

# Fewer plain rounds than this are the controller's probes, too few to call a measurement.
PLAIN_ROUNDS_TO_MEASURE = 20


class RawRound(NamedTuple):
    request_id: str
    source: RoundSource
    depth: int
    accepted: int
    seconds: float
    batch: int = 1


def acceptance_by_depth(
    rounds: Mapping[tuple[int, int], int], max_depth: int
) -> list[DepthAcceptance]:
    """One row a depth, from the number of rounds with each (depth, accepted)."""
    rows = []
    survival, expected_accepted = 1.0, 0.0
    for position in range(1, max_depth + 1):
        row = DepthAcceptance(depth=position)
        for (depth, accepted), count in rounds.items():
            if depth >= position:
                row.drafted += count
                row.reached += count * (accepted >= position - 1)
                row.accepted += count * (accepted >= position)
        if row.reached:
            row.position_acceptance = row.accepted / row.reached
        # Chaining the positions lets rounds of every depth inform each row.
        survival *= row.position_acceptance or 0.0
        expected_accepted += survival
        if row.drafted:
            row.acceptance = expected_accepted / position
        rows.append(row)
    return rows


def speed(
    rounds: Sequence[RawRound], estimated_plain: float | None, latest: Timings | None
) -> Speed:
    # A plain round is a yardstick only for batches of its own size.
    size = (rounds[-1].batch - 1).bit_length() if rounds else 0
    rounds = [round for round in rounds if (round.batch - 1).bit_length() == size]
    plain_rounds = [round for round in rounds if round.depth == 0]
    measured = len(plain_rounds) >= PLAIN_ROUNDS_TO_MEASURE or (
        bool(rounds) and len(plain_rounds) == len(rounds)
    )
    decode = _tokens_per_second(rounds)
    plain = _tokens_per_second(plain_rounds) if measured else estimated_plain
    # No round is cheaper than a plain step, so any gain beyond its tokens is a change of load.
    explained = fmean(round.accepted + 1 for round in rounds) if rounds else 1.0
    if decode and plain and plain < decode / explained:
        plain, measured = decode / explained, False
    return Speed(
        decode_tokens_per_second=decode,
        plain_tokens_per_second=plain,
        plain_is_estimate=not measured,
        speedup=decode / plain if decode and plain else None,
        prefill_tokens_per_second=(latest.prefill_tokens_per_second or None) if latest else None,
        time_to_first_token_seconds=latest.time_to_first_token_seconds if latest else None,
    )


def _tokens_per_second(rounds: Sequence[RawRound]) -> float | None:
    seconds = sum(round.seconds for round in rounds)
    return sum(round.accepted + 1 for round in rounds) / seconds if seconds else None
