"""Puts real chat templates through the same untidy histories, and prints what goes wrong.

    uv run python -m scripts.check_templates FOLDER_OR_FILE...

The templates are not part of this project: llama.cpp keeps many under `models/templates/`. Each
gets a tokenizer of single bytes, plus one token for everything in it that looks like a marker.
"""

import argparse
import json
import re
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

from mlx_lm import tokenizer_utils

from mtplxd.chat.tool_calls.detection import MlxLmFormat
from mtplxd.chat.tool_calls.xml_formats import MiniMax3
from mtplxd.errors import RequestError
from tests.support.chat import TOOLS, Bench, decoded, tool
from tests.support.scripted import ScriptedModel

BAR = "\uff5c"
MARKER = re.compile(
    rf"<[|{BAR}][\w▁:\"]+[|{BAR}]?>|<\w+\|>|</?(?:\w+:)?(?:think|tool_call|tool_response)>"
    rf"|\[/?[A-Z_]{{4,}}\]|<\w+_of_\w+>|\]~b\]|\[e~\[|\]<\]minimax\[>\[|{BAR}DSML{BAR}"
)
UNFORCED = (MlxLmFormat, MiniMax3)
ARGUMENTS = {"content": 'say "hi"\n  twice', "path": "7"}


def say(role, text, **fields):
    return {"role": role, "content": text, **fields}


def calls(*paths, text="", **fields):
    listed = [
        {"id": path, "function": {"name": "read_file", "arguments": json.dumps({"path": path})}}
        for path in paths
    ]
    return say("assistant", text, tool_calls=listed, **fields)


def result(path, text):
    return say("tool", text, tool_call_id=path)


# Each word that starts with Z must reach the prompt, in this order.
ASK = say("user", "Z1")
HISTORIES = {
    "late system": [
        say("system", "Z0"),
        ASK,
        say("assistant", "Z2"),
        say("system", "Z3"),
        say("user", "Z4"),
    ],
    "twice in a row": [
        ASK,
        say("user", "Z2"),
        say("assistant", "Z3"),
        say("assistant", "Z4"),
        say("user", "Z5"),
    ],
    "assistant first": [say("assistant", "Z0"), ASK],
    "empty reply": [ASK, say("assistant", ""), say("user", "Z2")],
    "tool loop": [ASK, calls("Z2"), result("Z2", "Z3"), calls("Z4"), result("Z4", "Z5")],
    "two calls": [ASK, calls("a", "b"), result("b", "Z3"), result("a", "Z2")],
    "text and a call": [ASK, calls("Z3", text="Z2", reasoning_content="Hm."), result("Z3", "Z4")],
    "interrupted": [ASK, calls("Z2"), result("Z2", "Z3"), say("user", "Z4")],
    "no result": [ASK, calls("Z2"), say("user", "Z3")],
    "stray result": [ASK, say("assistant", "Z2"), result("x", "Z3")],
    "begun reply": [ASK, say("assistant", "Z2")],
}
COMPOSED = tool(
    "composed",
    description={"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    mode={"anyOf": [{"$ref": "#/$defs/Mode"}, {"type": "null"}], "default": None},
    who={"$ref": "#/$defs/Who"},
)
COMPOSED["function"]["parameters"]["$defs"] = {
    "Mode": {"enum": ["Zfast", "slow"]},
    "Who": {"type": "object", "properties": {"Zname": {"type": "string"}}},
}


def bench_for(source):
    markers = sorted(set(MARKER.findall(source)) - {"<|im_start|>", "<|im_end|>"})
    model = ScriptedModel(template=source, added_tokens=[*markers, "<s>"], context_length=10**6)
    inner = model.tokenizer._tokenizer
    inner.bos_token = "<s>"
    if name := tokenizer_utils._infer_tool_parser(inner):
        module = __import__(f"mlx_lm.tool_parsers.{name}", fromlist=["*"])
        model.tokenizer._tool_parser = module.parse_tool_call
        model.tokenizer._tool_call_start = module.tool_call_start
        model.tokenizer._tool_call_end = module.tool_call_end
    return Bench(model), markers


def histories(bench, markers):
    for name, messages in HISTORIES.items():
        try:
            prompt = bench.prompt(messages, tools=TOOLS)
        except RequestError as error:
            yield f"{name}: {error}"
            continue
        words = sorted(set(re.findall(r"Z\d", json.dumps(messages))))
        if list(dict.fromkeys(re.findall(r"Z\d", prompt))) != words:
            yield f"{name}: text is lost or out of order"
        if name == "begun reply" and not prompt.endswith("Z2"):
            yield f"{name}: it is not continued"


def quoting(bench, markers):
    def special_tokens(text):
        messages = [say("user", text), calls("a", text=text), result("a", text)]
        return [
            token for token in bench.prepare(messages, tools=TOOLS).request.prompt if token > 255
        ]

    if special_tokens("a " + " ".join(markers)) != special_tokens("a"):
        yield "a quoted special token is read as one"


def schemas(bench, markers):
    prompt, plain = bench.prompt(tools=[COMPOSED]), bench.prompt(tools=[tool("composed")])
    if "Zfast" not in prompt or "Zname" not in prompt:
        yield "a nested field or an enum does not reach the prompt"
    if prompt.count("description") == plain.count("description"):
        yield "a parameter named description does not reach the prompt"


def round_trip(bench, markers):
    """A call as the template writes it is one that the model would write."""
    call = {"id": "abcdefghi", "function": {"name": "write_file", "arguments": ARGUMENTS}}
    fields = {"tools": TOOLS, "reasoning_effort": "none"}
    history = [ASK, say("assistant", "", tool_calls=[call]), result("abcdefghi", "Z2")]
    written = bench.prompt(history, **fields).partition("Z1")[2].partition("Z2")[0]
    template = bench.chat.template
    openers = template.call_format.openers
    start = min((at for o in openers if (at := written.find(o)) >= 0), default=0)
    thinking = template._thinking_after(bench.prompt(**fields))
    opened = thinking.closer if thinking and thinking.state == "open" else ""
    reply, _ = bench.parse(opened + written[start:].partition("<|im_end|>")[0], **fields)
    if decoded(reply)[:1] != [("write_file", ARGUMENTS)]:
        yield f"its own call is read as {reply.calls or reply.content!r}"
    if template.call_format.frame:
        made = bench.model.encode(opened + written[start:].partition("<|im_end|>")[0])
        subset = {"type": "allowed_tools", "allowed_tools": {"tools": TOOLS[:1]}}
        held, barred = (
            len(bench.prepare(**fields, tool_choice=choice).request.grammar.masks(made))
            for choice in (subset, "none")
        )
        if (
            not barred
            <= len(bench.model.encode((opened + written[start:]).split("twice")[0]))
            < held
        ):
            yield "a mask bars an allowed call, or allows a barred one"
    with suppress(RequestError) if type(template.call_format) in UNFORCED else nullcontext():
        bench.prepare(**fields, tool_choice="required").request.grammar.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="+", type=Path)
    paths = parser.parse_args().paths
    failed = False
    for file in (f for p in paths for f in (sorted(p.glob("*.jinja")) if p.is_dir() else [p])):
        bench, markers = bench_for(file.read_text())
        faults = []
        for check in (histories, quoting, schemas, round_trip):
            try:
                faults += check(bench, markers)
            except (RequestError, ValueError) as error:
                faults.append(f"{check.__name__}: {error}")
        name = type(bench.chat.template.call_format).__name__
        print(f"{file.stem}: {name}, {'FAILED' if faults else 'ok'}", *faults, sep="\n    ")
        failed = failed or bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
