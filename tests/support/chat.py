"""Chat templates in the manner of each family, and a `Chat` that is fed replies without a model."""

import json
from dataclasses import dataclass
from functools import cache
from itertools import cycle

from mtplxd.chat.output.deltas import collect
from mtplxd.chat.processor import ChatProcessor
from mtplxd.engine.request import Outcome, Token
from mtplxd.schema.requests import ChatRequest
from mtplxd.schema.usage import Timings, Usage
from mtplxd.settings import Settings
from tests.support.scripted import TEMPLATE, ScriptedModel

# Like Qwen3.5's, it allows one system message and only first, needs a user turn, knows no other
# roles, and drops the thinking of the turns before the last question.
STRICT = """\
{% set asked = namespace(at=-1) %}
{% for m in messages %}{% if m.role == 'user' %}{% set asked.at = loop.index0 %}{% endif %}
{% endfor %}
{% if asked.at < 0 %}{{ raise_exception('Nobody asked anything.') }}{% endif %}
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
{% if m.role not in ['system', 'user', 'assistant', 'tool'] %}{{ raise_exception('Odd role.') }}
{% elif m.role == 'system' and not loop.first %}{{ raise_exception('Late system message.') }}
{% endif %}
<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and loop.index0 > asked.at %}
THINK{{ m.reasoning_content }}DONE{% endif %}
{{ m.content }}{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant
{% if enable_thinking is true %}THINK{% elif enable_thinking is false %}THINKDONE{% endif %}"""

VALUE = "{{ v if v is string else v | tojson }}"
FENCE = '<|"|>'
BEGIN, SEPARATOR, END, ALL_BEGIN, ALL_END = (
    f"<\uff5ctool▁{name}\uff5c>"
    for name in ("call▁begin", "sep", "call▁end", "calls▁begin", "calls▁end")
)


def bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def gemma_value(value):
    if isinstance(value, str):
        return FENCE + value + FENCE
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{gemma_value(v)}" for k, v in value.items()) + "}"
    return json.dumps(value)


@dataclass(frozen=True)
class Family:
    call_template: str
    tokens: tuple[str, ...]
    write: object  # (name, arguments) -> the call as a model of this family writes it
    think: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    around: tuple[str, str, str] = ("", "\n", "")  # before, between and after calls

    @property
    def template(self):
        opener, closer = ("{{ " + json.dumps(marker) + " }}" for marker in self.think)
        text = STRICT.replace("CALL", self.call_template)
        return text.replace("THINK", opener).replace("DONE", closer)

    def calls(self, *calls):
        before, between, after = self.around
        return before + between.join(self.write(*call) for call in calls) + after

    def thought(self, text):
        return self.think[0] + text + self.think[1]

    def model(self, reply="", **options):
        return ScriptedModel(reply, template=self.template, added_tokens=self.tokens, **options)


def glm(gap):
    def write(name, arguments):
        pairs = (
            f"<arg_key>{k}</arg_key>{gap}<arg_value>{bare(v)}</arg_value>{gap}"
            for k, v in arguments.items()
        )
        return f"<tool_call>{name}{gap}{''.join(pairs)}</tool_call>"

    template = (
        "<tool_call>{{ f.name }}GAP{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
        "GAP<arg_value>" + VALUE + "</arg_value>GAP{% endfor %}</tool_call>"
    ).replace("GAP", gap)
    return Family(
        template, (*TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"), write
    )


def deepseek(before, between, after):
    def write(name, arguments):
        return f"{BEGIN}{before}{name}{between}{json.dumps(arguments)}{after}{END}"

    # Adding to a string fails on an object, as DeepSeek's own templates do.
    template = (
        f"{ALL_BEGIN}{BEGIN}{before}{{{{ f.name }}}}{between}{{{{ '' + f.arguments }}}}{after}"
    )
    tokens = (*TAGS[:2], BEGIN, SEPARATOR, END, ALL_BEGIN, ALL_END)
    return Family(template + END + ALL_END, tokens, write, around=(ALL_BEGIN, "", ALL_END))


TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
FAMILIES = {
    "json": Family(
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n'
        "</tool_call>",
        TAGS,
        lambda name, arguments: (
            f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        ),
    ),
    "qwen": Family(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
        f"<parameter={{{{ k }}}}>\n{VALUE}\n</parameter>\n{{% endfor %}}</function>\n</tool_call>",
        TAGS,
        lambda name, arguments: (
            f"<tool_call>\n<function={name}>\n"
            + "".join(f"<parameter={k}>\n{bare(v)}\n</parameter>\n" for k, v in arguments.items())
            + "</function>\n</tool_call>"
        ),
    ),
    "gemma": Family(
        "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments.items() %}"
        f"{{{{ k }}}}:{FENCE}{VALUE}{FENCE}{{% endfor %}}}}<tool_call|>",
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", FENCE),
        lambda name, arguments: f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>",
        think=("<|channel>thought\n", "\n<channel|>"),
        around=("", "", ""),
    ),
    "glm4.5": glm("\n"),
    "glm4.7": glm(""),
    "deepseek3": deepseek("function" + SEPARATOR, "\n```json\n", "\n```"),
    "deepseek3.1": deepseek("", SEPARATOR, ""),
}


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


STRING = {"type": "string"}
TOOLS = [
    tool("write_file", ["content", "path"], content=STRING, path=STRING),
    tool("read_file", ["path"], lines={"type": "array"}, number={"type": "integer"}, path=STRING),
    tool("now"),
]
QUESTION = [{"role": "user", "content": "Go."}]


class Bench:
    """Prepares requests for one tokenizer, and parses replies that are given as text."""

    def __init__(self, model, template_file=None):
        self.model = model
        self.chat = ChatProcessor(model, template_file)

    def prepare(self, messages=QUESTION, settings=None, **fields):
        body = ChatRequest.parse({"messages": messages, **fields})
        return self.chat.prepare(body, settings or Settings(), "test")

    def prompt(self, messages=QUESTION, **fields):
        return self.model.tokenizer.decode(self.prepare(messages, **fields).request.prompt)

    def parse(self, reply, blocks=(1,), end="stop", **fields):
        """The joined reply and its finish reason. `blocks` are sizes, which repeat."""
        prepared = self.prepare(**fields)
        tokens = self.model.encode(reply) if isinstance(reply, str) else list(reply)
        if rule := prepared.request.stop_rule:
            last = next((i for i, token in enumerate(tokens) if rule.hit(token)), None)
            tokens, end = (tokens, end) if last is None else (tokens[: last + 1], "stop")
        logprob = -1.0 if fields.get("logprobs") else None
        deltas, start, sizes = [], 0, cycle(blocks)
        while start < len(tokens):
            block = tokens[start : start + next(sizes)]
            deltas += prepared.parser.feed([Token(token, logprob) for token in block])
            start += len(block)
        deltas += prepared.parser.finish(Outcome(end, Usage(), Timings()))
        return collect(deltas), prepared.parser.finish_reason


@cache
def family_bench(name):
    return Bench(FAMILIES[name].model())


@cache
def template_bench(template=TEMPLATE):
    return Bench(ScriptedModel(template=template))


def decoded(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.calls]
