"""What mtplxd offers its users, as lines of text. A later version may add lines, and drop none."""

import argparse
import dataclasses
import importlib
import inspect
import json
import typing
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel
from typing_extensions import is_typeddict

from mtplxd.cli import COMMANDS
from mtplxd.cli.parser import Parser
from mtplxd.controller.store import Store
from mtplxd.host.hardware import detect
from mtplxd.loader.loading import load_model
from mtplxd.settings import Settings

HERE = Path(__file__).parent
TARGET = HERE / "target"
GOLDEN = HERE.parent / "golden"

# The inputs of the stored files.
PROMPT = "A prompt that is long enough for the disk cache to keep it."
HISTORY = ["One line", "Two\nlines, één ☃"]
TRAINING = {"tokens": 512, "steps": 2, "batch_size": 1, "row_length": 128, "rows_at_once": 4}

PUBLIC = {
    "mtplxd": ["MTPLXClient", "AsyncMTPLXClient", "__version__"],
    "mtplxd.client": ["APIError", "NotRunningError", "VersionError"],
    "mtplxd.errors": ["MtplxError", "UsageError", "RequestError", "ModelError"],
    "mtplxd.generation": ["generate", "Generation"],
    "mtplxd.controller": ["DepthController", "Policy", "Decision", "Estimate"],
    "mtplxd.schema.replies": ["ChatCompletion", "ChatChunk", "Completion", "ModelList"],
    "mtplxd.schema.controls": ["AppliedSettings", "ModelControls", "DraftControl", "DefaultModel"],
    "mtplxd.schema.stats": ["Stats", "ModelStats", "Health"],
    "mtplxd.schema.events": ["Event"],
    "mtplxd.schema.usage": ["Usage", "Timings"],
}
# Of these classes the manual shows only some members, and a constructor's first parameter.
SHOWN = {
    "DepthController": {"start_request", "estimates"},
    "Policy": {"choose", "observe"},
    "Decision": set(),
    "Usage": set(),
}
CHECKPOINTS = {
    "trained": (TARGET, HERE / "acfdf3a/head"),
    "gemma4_dense": (GOLDEN / "gemma4_dense/target", GOLDEN / "gemma4_dense/head"),
    "glm4_moe": (GOLDEN / "glm4_moe/target", "auto"),
    "qwen3_5_mtplx": (GOLDEN / "qwen3_5_mtplx/target", "auto"),
    "no head": (GOLDEN / "qwen3_next/target", "none"),
}


def commands():
    for name, command in COMMANDS.items():
        parser = Parser()
        command.add_flags(parser)
        yield from _flags(f"mtplxd {name}", parser)
    with _parsers_made() as parsers:
        importlib.import_module("mtplx_tui.cli").main(["--version"])
    yield from _flags("mtplx-tui", parsers[0])


def _flags(command, parser):
    yield command
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for verb, inner in action.choices.items():
                yield from _flags(f"{command} {verb}", inner)
        else:
            value = "" if action.nargs == 0 else " VALUE"
            yield from (f"{command} {flag}{value}" for flag in action.option_strings)


@contextmanager
def _parsers_made():
    parsers, original = [], Parser.parse_known_args

    def note(self, *args, **options):
        parsers.append(self)
        raise SystemExit

    Parser.parse_known_args = note
    try:
        yield parsers
    except SystemExit:
        pass
    finally:
        Parser.parse_known_args = original


def python_names():
    for module, names in PUBLIC.items():
        for name in names:
            yield from _described(
                f"{module}.{name}", getattr(importlib.import_module(module), name)
            )


def _described(name, value):
    yield name
    if inspect.isfunction(value):
        yield from _parameters(name, value)
    elif typing.get_args(value):
        yield from (f"{name} may be {kind.__name__}" for kind in typing.get_args(value))
    elif is_typeddict(value):
        yield from (f"{name}[{key}]" for key in value.__annotations__)
    elif inspect.isclass(value):
        yield from _members(name, value)


def _members(name, kind):
    if issubclass(kind, BaseModel):
        yield from (f"{name}.{field}" for field in kind.model_fields)
    elif dataclasses.is_dataclass(kind) and kind.__name__ not in SHOWN:
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    elif issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-1])
    elif kind.__name__ == "DepthController":
        yield from (line for line in _parameters(name, kind) if "max_depth" in line)
    elif kind.__name__ not in SHOWN:
        yield from _parameters(name, kind)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("mtplxd")]
    for member in SHOWN.get(kind.__name__, {member for base in ours for member in vars(base)}):
        value = inspect.getattr_static(kind, member)
        if member.startswith(("_", "model_post_init", "address")):
            continue
        if inspect.isfunction(value) or isinstance(value, property):
            yield from _described(f"{name}.{member}", value)


def _parameters(name, function):
    """A new parameter with a default adds a line. A new one without changes the last line."""
    required = []
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        bare = parameter.replace(annotation=parameter.empty)
        by_position = bare.kind in (bare.POSITIONAL_ONLY, bare.POSITIONAL_OR_KEYWORD)
        yield f"{name} takes {bare}" + (f" at {index}" if by_position else "")
        if bare.default is bare.empty and not str(bare).startswith("*"):
            required.append(bare.name)
    yield f"{name} requires ({', '.join(required)})"


def settings(running):
    yield from (f"{name} = {json.dumps(value)}" for name, value in Settings().shown().items())
    yield from (f"{name} is live" for name in running.client.settings().live)


def routes(running):
    """Each route, and each field of its request and replies, as `/openapi.json` has them."""
    description = running.fetch("GET", "/openapi.json").json
    shapes = description["components"]["schemas"]

    def fields(place, schema, within=()):
        if reference := schema.get("$ref"):
            if reference not in within:
                yield from fields(place, shapes[reference.split("/")[-1]], (*within, reference))
            return
        for name, inner in schema.get("properties", {}).items():
            yield f"{place}.{name}"
            yield from fields(f"{place}.{name}", inner, within)
        branches = [*schema.get("anyOf", []), *schema.get("oneOf", []), schema.get("items")]
        for inner in filter(None, branches):
            yield from fields(place, inner, within)

    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield route
            if body := operation.get("requestBody"):
                yield from fields(f"{route} body", body["content"]["application/json"]["schema"])
            for media, content in operation["responses"]["200"]["content"].items():
                part = "event" if media == "text/event-stream" else "reply"
                yield from fields(f"{route} {part}", content.get("schema", {}))


def replies(running):
    """The fields that are in fact sent, which a description could promise in vain."""
    client, hello = running.client, [{"role": "user", "content": "Hello"}]
    options = {"max_tokens": 8, "ignore_eos": True, "logprobs": True, "draft_block_size": 2}
    yield from _keys("chat", client.chat_completion(hello, **options))
    yield from _keys("chunk", list(client.stream_chat_completion(hello, **options)))
    yield from _keys("completion", client.completion("Hello", **options | {"logprobs": 0}))
    yield from _keys("error", running.fetch("POST", "/v1/completions", {}).json)
    for path in ("/health", "/v1/models", "/v1/model-controls", "/settings"):
        yield from _keys(path, running.fetch("GET", path).json)


def _keys(place, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(place, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{place}.{key}"
            if key != "top_logprobs":
                yield from _keys(f"{place}.{key}", item)


def metrics(running):
    running.client.completion("Hello", max_tokens=40, ignore_eos=True, draft_block_size=1)
    running.client.completion("Again", max_tokens=40, ignore_eos=True, draft_block_size=0)
    for family in text_string_to_metric_families(running.fetch("GET", "/metrics").text):
        for sample in family.samples:
            yield f"{family.type} {sample.name}"
            yield from (f"{sample.name} by {label}" for label in sample.labels)


def fingerprints():
    """They name what `tune` and the controller have stored, so a change would orphan it."""
    for name, (target, head) in CHECKPOINTS.items():
        for quantize in ("none", "8"):
            info = load_model(Settings(model=str(target), head=str(head), quantize=quantize)).info
            hardware = dataclasses.replace(detect(info.backend), backend="metal", chip="Apple M4")
            store = Store(info, hardware)
            for path in (store.profile_path, store.learned_path):
                yield f"{name}, {quantize}: {info.fingerprint} {path.parent.name}/{path.name}"


ALONE = (commands, python_names, fingerprints)
OF_A_DAEMON = (settings, routes, replies, metrics)
