"""What a conversation allows its reply: which tools, which answer, and how much is enforced."""

from dataclasses import dataclass, replace

from mtplxd.chat.calls.prompted import Prompted
from mtplxd.chat.grammar import Grammars, UnenforceableError
from mtplxd.chat.leniency import relax
from mtplxd.chat.masks import Masks
from mtplxd.chat.normal_form import Normaliser
from mtplxd.chat.reader import Layout
from mtplxd.errors import RequestError
from mtplxd.schema.conversation import Answer, Conversation, Tool


@dataclass(frozen=True)
class Enforcement:
    masks: Masks | None = None
    unenforced: tuple[str, ...] = ()  # JSON Schema keywords


def offered_tools(conversation: Conversation) -> list[Tool]:
    """The tools that the prompt shows, with their schemas in the normal form."""
    tools, forced = conversation.tools, conversation.forced_tool
    if forced is not None and all(tool.name != forced for tool in tools):
        raise RequestError(f"tool_choice: {forced[:128]} is not in tools.", param="tool_choice")
    if conversation.tool_mode == "required" and not tools:
        raise RequestError("tool_choice: a call is required, so give tools.", param="tool_choice")
    if conversation.tool_mode == "none":
        return []
    normalise = Normaliser().normalise
    return [replace(tool, parameters=normalise(tool.parameters)) for tool in tools]


def enforce(
    grammars: Grammars, layout: Layout, tools: list[Tool], answer: Answer | None
) -> Enforcement:
    """Raises RequestError for an invalid schema, or a strict one that cannot be enforced."""
    if layout.forced:
        return _enforce(grammars, layout, tools, answer)
    if not isinstance(layout.syntax, Prompted):
        return Enforcement()
    # Nobody asked for this grammar, so it must not be why a request fails.
    loose = replace(layout, tools={name: {"type": "object"} for name in layout.tools})
    try:
        return _enforce(grammars, layout, [replace(tool, strict=False) for tool in tools], None)
    except RequestError:
        try:
            return Enforcement(grammars.compile(loose), ("parameters",))
        except RequestError:
            return Enforcement(None, ("parameters",))


def _enforce(
    grammars: Grammars, layout: Layout, tools: list[Tool], answer: Answer | None
) -> Enforcement:
    param = answer.param if answer else "tools"
    try:
        return Enforcement(grammars.compile(layout, param))
    except UnenforceableError:
        pass
    names = [tool.name for tool in tools if not tool.strict and tool.name in layout.tools]
    lenient = [layout.tools[name] for name in names]
    if answer and not answer.strict:
        lenient.append(Normaliser().normalise(answer.schema))
    relaxed, dropped = relax(lenient, lambda schemas: grammars.problems(schemas, param))
    layout = replace(
        layout,
        tools={**layout.tools, **dict(zip(names, relaxed, strict=False))},
        answer=relaxed[-1] if answer and not answer.strict else layout.answer,
    )
    return Enforcement(grammars.compile(layout, param), tuple(sorted(dropped)))
