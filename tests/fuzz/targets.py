"""Each of our parsers and readers, with samples to damage and what must hold for any bytes.

A reader may refuse its input with an MtplxError. Any other exception is a fault.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain

import mlx.core as mx

from mtplx_tui.recording import Recording
from mtplxd import paths
from mtplxd.api.http.bodies import parse_object
from mtplxd.chat.output.deltas import collect
from mtplxd.chat.output.parser import Detokenizer, ReplyParser
from mtplxd.chat.output.text_parser import StopStrings, TextParser
from mtplxd.checkpoints import checkpoint
from mtplxd.checkpoints.config import context_length, read_config
from mtplxd.checkpoints.vocabulary import Vocabulary
from mtplxd.controller.startup import make_controller
from mtplxd.controller.store import Store
from mtplxd.engine.request import Outcome, Token
from mtplxd.errors import MtplxError
from mtplxd.host.hardware import detect
from mtplxd.schema.messages import MessagesRequest
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.schema.responses import ResponsesRequest
from mtplxd.schema.usage import Timings, Usage
from mtplxd.settings import Settings, load_settings
from mtplxd.training.user_text import read_documents
from mtplxd.tuning.prompts import read_prompts
from tests.fuzz.replies import FORMATS, REPLIES
from tests.released.surface import GOLDEN, HERE
from tests.support.chat import FAMILIES, TOOLS, family_bench, tool
from tests.support.hostile import chain_of_references
from tests.support.scripted import EOS, ScriptedModel, byte_tokenizer

FILES = HERE / "acfdf3a"


@dataclass(frozen=True)
class Target:
    read: Callable[[bytes], None]
    samples: list[bytes]

    def check(self, data: bytes) -> None:
        with suppress(MtplxError):
            self.read(data)


def _file(name, data):
    path = paths.state_dir() / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


def _json(*values):
    return [json.dumps(value).encode() for value in values]


def tool_calls(data):
    """The first byte chooses the call format, and the second how the reply ends."""
    number, end, *text = data.ljust(2)
    vocabulary, reply_format = _vocabulary(), FORMATS[number % len(FORMATS)]
    reply_format = replace(reply_format, single_call=bool(end & 4))
    outcome = Outcome("length" if end & 1 else "stop", Usage(), Timings())
    tokens = [Token(byte) for byte in text]

    def parsed(size):
        stops = StopStrings(["ll"] if end & 2 else [])
        parser = ReplyParser(
            Detokenizer(vocabulary, opens_text=True), TextParser(reply_format, stops)
        )
        blocks = (tokens[start : start + size] for start in range(0, len(tokens), size))
        reply = collect([*chain.from_iterable(map(parser.feed, blocks)), *parser.finish(outcome)])
        calls = [(call.name, call.arguments) for call in reply.calls]
        return reply.content, reply.reasoning, calls, parser.finish_reason

    whole = parsed(len(tokens) + 1)
    assert whole == parsed(1 + end // 8), "the reply depends on where its blocks end"
    json.dumps(whole, ensure_ascii=False).encode()


@cache
def _vocabulary():
    return Vocabulary(byte_tokenizer(), {EOS})


def schemas(data):
    schema = parse_object(data)
    name = list(FAMILIES)[len(data) % len(FAMILIES)]
    bench, tools = (
        family_bench(name),
        [tool("f") | {"function": {"name": "f", "parameters": schema}}],
    )
    call = FAMILIES[name].calls(("f", {"a": 1, "b": ["x"]}))
    assert bench.parse(call, tools=tools)[1] == "tool_calls"
    answer = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    forced = {"tools": tools, "tool_choice": "required"}
    grammar = bench.prepare(
        **forced if len(data) % 2 else {"response_format": answer}
    ).request.grammar
    assert grammar.masks(()).any()


def requests(data):
    fields = parse_object(data)
    shapes = {"input": ResponsesRequest, "system": MessagesRequest, "prompt": CompletionRequest}
    body = next((shapes[key] for key in shapes if key in fields), ChatRequest).parse(fields)
    assert family_bench("qwen").chat.prepare(body, Settings(), "fuzz").request.prompt


def config(data):
    _file("config.toml", data)
    try:
        json.dumps(load_settings().shown(), allow_nan=False)
    finally:
        paths.config_file().unlink()


@cache
def _machine():
    info = ScriptedModel(max_depth=6).info
    return info, detect(info.backend)


def controller_file(kind, data):
    store = Store(*_machine())
    for name, path in (("profile", store.profile_path), ("learned", store.learned_path)):
        sample = (FILES / f"{name}.json").read_bytes()
        _file(path.relative_to(paths.state_dir()), data if name == kind else sample)
    controller = make_controller(_machine()[0], Settings(adaptive_policy="expected_value"))
    policy = controller.start_request()
    for context in range(12):
        depth = policy.choose(context)
        assert 0 <= depth <= 6
        policy.observe(depth=depth, accepted=depth // 2, seconds=0.01, context_tokens=context)
    assert all(math.isfinite(each.tokens_per_second) for each in controller.estimates())
    controller.save()


def recording(data):
    with Recording(_file("run.jsonl", data)) as opened:
        assert all(math.isfinite(event.time) for event in opened.events())


def model_config(data):
    found = read_config(_file("model/config.json", data).parent)
    assert 0 < context_length(found) < 2**31
    assert not any(name.startswith(("/", "../")) for name in checkpoint.sidecar_names(found))


def shard_index(data):
    _file("model/config.json", b'{"model_type": "llama"}')
    _file("model/model.safetensors", b"")
    folder = _file("model/model.safetensors.index.json", data).parent
    assert all(file.is_file() for file in checkpoint.shard_files(folder))


def tensor_header(data):
    path = _file("tensors.safetensors", len(data).to_bytes(8, "little") + data + bytes(64))
    tensors = checkpoint.read_headers([path])
    checkpoint.fingerprint(tensors)
    with suppress(RuntimeError, ValueError):  # MLX may refuse more, but not read past the file.
        loaded = mx.load(str(path))
        assert all(array.nbytes <= 64 for array in loaded.values())
        mx.eval(loaded)


def prompts(data):
    assert read_prompts(_file("prompts.txt", data))


def training_text(data):
    assert read_documents(_file("text.txt", data))


_SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"anyOf": [{"type": "integer", "minimum": 0}, {"enum": ["x", None]}]},
        "b": {"type": "array", "items": {"$ref": "#/$defs/a"}, "maxItems": 3},
    },
    "required": ["a"],
    "$defs": {"a": {"allOf": [{"type": "string", "pattern": "^[a-z]+$"}, {"maxLength": 9}]}},
}
_MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "Rules"}]},
    {"role": "user", "content": "Hi"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "now", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "Noon"},
]
_FIELDS = {"stop": ["x"], "seed": 1, "top_k": 3, "logit_bias": {"1": 2}, "reasoning_effort": "low"}
_ANTHROPIC = {
    "system": [{"type": "text", "text": "Rules"}],
    "max_tokens": 5,
    "tools": [{"name": "now", "input_schema": _SCHEMA}],
    "messages": [
        _MESSAGES[1],
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "now", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Noon"}],
        },
    ],
}
_RESPONSES = {
    "tools": [
        {"type": "function", "name": "now", "parameters": _SCHEMA},
        {"type": "custom", "name": "c"},
    ],
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "eA=="},
        {"type": "function_call", "call_id": "1", "name": "now", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Noon"},
    ],
}
_HEADER = {
    "__metadata__": {"format": "mlx"},
    "a": {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]},
    "b": {"dtype": "BF16", "shape": [16], "data_offsets": [32, 64]},
}
_RECORDS = b"\n".join(_json({"messages": _MESSAGES[1:2]}, {"prompt": "a", "completion": "b"}))

TARGETS = {
    "tool_calls": Target(
        tool_calls,
        [
            bytes([index, end]) + text.encode()
            for index, text in enumerate(REPLIES)
            for end in (0, 21)
        ],
    ),
    "schemas": Target(schemas, _json(_SCHEMA, chain_of_references(3, width=2))),
    "requests": Target(
        requests,
        _json(
            {"messages": _MESSAGES, "tools": TOOLS[1:]},
            {"messages": _MESSAGES[1:2], "chat_template_kwargs": {"a": 1}, **_FIELDS},
            {"prompt": ["a", "b"], "echo": True, "logprobs": 1, "n": 2},
            _ANTHROPIC,
            _RESPONSES,
        ),
    ),
    "config": Target(config, [(FILES / "config.toml").read_bytes()]),
    **{
        kind: Target(partial(controller_file, kind), [(FILES / f"{kind}.json").read_bytes()])
        for kind in ("profile", "learned")
    },
    "recording": Target(
        recording, [b"\n".join((FILES / "recording.jsonl").read_bytes().split(b"\n")[:5])]
    ),
    "model_config": Target(
        model_config,
        [
            (folder / "config.json").read_bytes()
            for folder in (
                GOLDEN / "deepseek_v3/target",
                GOLDEN / "qwen3_5_mtplx/target",
                FILES / "head",
            )
        ],
    ),
    "shard_index": Target(shard_index, _json({"weight_map": {"a": "model.safetensors"}})),
    "tensor_header": Target(tensor_header, _json(_HEADER)),
    "prompts": Target(prompts, [_RECORDS, b"One\n---\nTwo"]),
    "training_text": Target(training_text, [_RECORDS, b"Plain text."]),
}
