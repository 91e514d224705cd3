"""What is kept about one model on one machine: tune's profile, and what was learned since."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import structlog
from pydantic import BaseModel, Field, ValidationError, model_validator

from mtplxd.controller.acceptance import MATCH_LENGTHS
from mtplxd.controller.costs import WIDTHS
from mtplxd.errors import MtplxError, UsageError
from mtplxd.host.hardware import Hardware
from mtplxd.paths import read_user_text, state_dir, write_atomically
from mtplxd.schema.model import ModelInfo

log = structlog.get_logger()

_Stored = TypeVar("_Stored", bound=BaseModel)
Chance = Annotated[float, Field(ge=0, le=1)]
Cost = Annotated[float, Field(ge=1e-6, le=1e6)]


class Profile(BaseModel):
    """A verdict of `tune`. Depth 0 means that plain decoding won."""

    format_version: Literal[1] = 1
    created: str
    model: str
    head: str | None
    quantization: str
    hardware: str
    depth: int = Field(ge=0)
    plain_seconds: Cost
    round_cost: list[Cost] = Field(min_length=2, max_length=65)  # by depth from 0, in plain steps
    acceptance: list[Chance] = Field(min_length=1)  # of each draft, given those before it
    ruled_out: list[Annotated[int, Field(ge=1)]]


class LearnedCosts(BaseModel):
    """The seconds of a step, for one size of batch and length of context. None is not measured."""

    sequences: int = Field(ge=1, le=4096)
    context: int = Field(ge=0, le=32)  # the number of doublings past a short context
    depth: int | None = Field(None, ge=0)
    by_depth: list[Cost | None] = Field(min_length=1)
    by_width: list[Cost | None]


class Learned(BaseModel):
    """What a controller needs to resume."""

    costs: list[LearnedCosts] = Field(max_length=500)
    head_acceptance: list[Chance]
    copy_acceptance: list[Chance] = Field(min_length=len(MATCH_LENGTHS))
    margin_acceptance: list[Chance] = []

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, data: Any) -> Any:
        """Version 1 has a lone request's seconds by context: at each depth, then at each width."""
        if not (isinstance(data, dict) and isinstance(data.get("seconds"), dict)):
            return data
        cut = -sum(width < 16 for width in WIDTHS)
        costs = [
            {"sequences": 1, "context": context, "by_depth": each[:cut], "by_width": each[cut:]}
            for context, each in data["seconds"].items()
            if isinstance(each, list)
        ]
        return {**data, "costs": costs}


class _LearnedFile(BaseModel):
    """The stored form of what a controller has learned."""

    format_version: Literal[1, 2] = 2
    since: str | None  # the `created` of the profile in force
    learned: Learned


class Store:
    """The files of one model on this machine: its profile, and what was learned since."""

    def __init__(self, info: ModelInfo, hardware: Hardware) -> None:
        # The fingerprint covers the target, the head and the quantization of both.
        key = f"{info.fingerprint} {hardware.backend} {hardware.chip}"
        name = f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
        self.profile_path = state_dir() / "profiles" / name
        self.learned_path = state_dir() / "learned" / name

    def profile(self) -> Profile | None:
        return _read_or_ignore(self.profile_path, Profile, "Run `mtplxd tune` to replace it.")

    def save_profile(self, profile: Profile) -> None:
        write_atomically(self.profile_path, profile.model_dump_json(indent=2) + "\n")

    def learned(self, profile: Profile | None) -> Learned | None:
        """Nothing that was learned before the latest tune."""
        file = _read_or_ignore(self.learned_path, _LearnedFile, "It will be learned again.")
        return file.learned if file and file.since == (profile and profile.created) else None

    def save_learned(self, profile: Profile | None, learned: Learned) -> None:
        """A full or read-only disk must not stop the engine."""
        try:
            file = _LearnedFile(since=profile.created if profile else None, learned=learned)
            write_atomically(self.learned_path, file.model_dump_json())
        except MtplxError as error:
            log.warning("could not save what the controller has learned", reason=str(error))


def read_stored(path: Path, kind: type[_Stored]) -> _Stored:
    """Raises UsageError, saying what is wrong with the file."""
    try:
        return kind.model_validate(json.loads(read_user_text(path)))
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format_version",):
            raise UsageError(f"{path} was written by another version of mtplxd.") from error
        place = ".".join(map(str, first["loc"])) or "the top"
        raise UsageError(f"{path} is damaged at {place}: {first['msg']}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}.") from error


def _read_or_ignore(path: Path, kind: type[_Stored], advice: str) -> _Stored | None:
    try:
        return read_stored(path, kind)
    except UsageError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            log.warning("ignoring a stored file", reason=f"{error} {advice}")
        return None
