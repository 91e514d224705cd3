"""Small chat templates, each with the quirks of one family's real template."""

from functools import cache

from tests.support.chat import STRICT, VALUE, Bench
from tests.support.scripted import ScriptedModel

REFUSE = "{{ raise_exception('No.') }}"

# Users and replies alternate, calls aside. No reply is empty, and the text beside a call is lost.
MISTRAL = (
    "{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}{% set turn = namespace(user=true) %}"
    "{% for m in messages %}"
    "{% if m.role in ['user', 'assistant'] and not m.tool_calls %}"
    "{% if (m.role == 'user') != turn.user or (not turn.user and not m.content) %}"
    + REFUSE
    + "{% endif %}"
    "{% set turn.user = not turn.user %}{% endif %}"
    "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    "{% elif m.tool_calls %}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}"
    "[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>"
    "{% elif m.content is string %}{{ m.content }}<|im_end|>"
    "{% else %}{% for p in m.content %}"
    "{{ '[THINK]' ~ p.thinking ~ '[/THINK]' if p.type == 'thinking' else p.text }}"
    "{% endfor %}<|im_end|>{% endif %}{% endfor %}"
)
# One call in a turn, with no marker and no text.
LLAMA = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}" + REFUSE + "{% endif %}"
    '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", '
    '"parameters": {{ f.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}<|im_end|>'
    "{% endfor %}<|im_start|>assistant:"
)
# A tool loop is one turn, a call's text comes after its results, and a parameter is its type.
GEMMA = (
    "{% macro fields(schema) %}{% for k, v in schema.properties.items() if k != 'description' %}"
    "{{ k }}:{{ v.type }}{{ v.enum }}{{ '?' if v.nullable }}"
    "{% if v.properties %}({{ fields(v) }}){% endif %};{% endfor %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name }}({{ fields(t.function.parameters) }})"
    "{% endfor %}{% for m in messages if m.role != 'tool' %}"
    "{% if m.role != 'assistant' or loop.first or loop.previtem.role != 'assistant' %}"
    "<|im_start|>{{ m.role }}:{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{}<tool_call|>"
    "{% for r in messages if r.tool_call_id == c.id %}<|result>{{ r.content }}<result|>{% endfor %}"
    "{% endfor %}{{ m.content }}{% if m.content or not m.tool_calls %}<|im_end|>{% endif %}"
    "{% endfor %}{% if messages[-1].role != 'tool' %}<|im_start|>assistant:{% endif %}"
)
# Channels. It refuses their markers in a text, and a call with both text and thinking.
HARMONY = (
    "Effort: {{ reasoning_effort }}{{ tools | tojson if tools }}{% for m in messages %}"
    "{% if '<|channel|>' in m.content or (m.tool_calls and m.content and m.reasoning_content) %}"
    + REFUSE
    + "{% elif m.tool_calls %}{% if m.reasoning_content %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|>{% endif %}"
    "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"
)


def _strict(call, opener="<think>", closer="</think>"):
    return STRICT.replace("CALL", call).replace("THINK", opener).replace("DONE", closer)


def _each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


DSML, M3 = "\uff5cDSML\uff5c", "]<]minimax[>["
TEMPLATES = {
    "mistral": (MISTRAL, "[INST] [/INST] [TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK]"),
    "llama": (LLAMA, "<|python_tag|>"),
    "gemma": (GEMMA, '<|tool_call> <tool_call|> <|result> <result|> <|"|>'),
    "harmony": (HARMONY, "<|start|> <|channel|> <|message|> <|end|> <|call|> <|constrain|>"),
    "seed": (
        _strict(
            "<seed:tool_call>\n<function={{ f.name }}>\n"
            + _each("<parameter={{ k }}>{{ v }}</parameter>\n")
            + "</function>\n</seed:tool_call>",
            "<seed:think>",
            "</seed:think>",
        ),
        "<seed:think> </seed:think> <seed:tool_call> </seed:tool_call>",
    ),
    "kimi": (
        _strict(
            "<|tool_calls_section_begin|><|tool_call_begin|>{{ call.id }} {{ f.name }}"
            "<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
        ),
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_end|>",
    ),
    "minimax": (
        _strict(
            '<minimax:tool_call>\n<invoke name="{{ f.name }}">'
            + _each('<parameter name="{{ k }}">' + VALUE + "</parameter>")
        ),
        "<minimax:tool_call> </minimax:tool_call>",
    ),
    "minimax3": (_strict(M3 + '<invoke name="{{ f.name }}">'), M3),
    "dsml": (_strict(f'<{DSML}tool_calls>\n<{DSML}invoke name="{{{{ f.name }}}}">'), DSML),
}


def quirk_model(name, reply="", **options):
    template, tokens = TEMPLATES[name]
    return ScriptedModel(reply, template=template, added_tokens=tokens.split(), **options)


@cache
def quirk_bench(name):
    return Bench(quirk_model(name))
