"""Structured output and forced tool calls, as grammars for llguidance."""

from collections.abc import Collection, Sequence

from mtplxd.chat.calls import harmony
from mtplxd.chat.calls.prompted import Prompted
from mtplxd.chat.calls.schemas import Schema
from mtplxd.chat.lark import Lark, any_of, literal
from mtplxd.chat.masks import Compiler, Masks
from mtplxd.chat.reader import Layout
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.errors import RequestError


class UnenforceableError(RequestError):
    """A schema is invalid, or says something that a grammar cannot."""


class Grammars:
    """Compiles grammars for one model, on any thread."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, eos_tokens: Collection[int], markup: str
    ) -> None:
        """`markup` holds every marker of the model's thinking and call syntax."""
        self._compiler = Compiler(vocabulary, size, eos_tokens, markup)

    def problems(self, schemas: Sequence[Schema], param: str | None = None) -> list[str | None]:
        """Why each schema cannot be enforced, or None if it can. Raises past a limit."""
        return self._compiler.start(param).problems([_alone(schema) for schema in schemas])

    def compile(self, layout: Layout, answer_param: str = "response_format") -> Masks | None:
        """None when the reply is free. Raises RequestError for a schema that cannot be enforced."""
        if not (layout.forced or isinstance(layout.syntax, Prompted)):
            return None
        answers = layout.answer is not None and not layout.must_call
        masks = self._compiler.start(answer_param if answers else "tools")
        checked = [] if layout.answer is None else [(layout.answer, answer_param, "")]
        if layout.syntax:
            checked += [(schema, "tools", f" of {name}") for name, schema in layout.tools.items()]
        problems = masks.problems([_alone(schema) for schema, *_ in checked])
        for problem, (_, param, whose) in zip(problems, checked, strict=True):
            if problem:
                masks.close()
                raise UnenforceableError(
                    f"The schema{whose} is invalid or unsupported: {problem}.",
                    param=param,
                    code="invalid_schema",
                )
        masks.follow(_source(layout))
        return masks


def _source(layout: Layout) -> str:
    lark, choices = Lark(), []
    if layout.answer is not None and not layout.must_call:
        answer = lark.json(layout.answer, indented=True)
        choices.append(harmony.answer_grammar(answer) if layout.channels else answer)
    if isinstance(layout.syntax, Prompted) and not layout.forced:
        choices.append(layout.syntax.free_grammar(lark, layout.tools, single=layout.single_call))
    elif layout.syntax:
        choices.append(layout.syntax.grammar(lark, layout.tools, single=layout.single_call))
    start = any_of(choices)
    if thinking := layout.thinking:
        thought = lark.text_through(thinking.closer) + r" /\n{1,2}/?"
        if thinking.state == "open":
            start = f"{thought} {start}"
        elif thinking.state == "optional":
            start = rf"/\n/? ({literal(thinking.opener)} {thought})? {start}"
    return lark.source(start)


def _alone(schema: Schema) -> str:
    lark = Lark()
    return lark.source(lark.json(schema))
