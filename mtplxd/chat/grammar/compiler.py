"""The grammar of a reply that follows a schema or must call a tool."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from mtplxd.chat.grammar.masks import Masks
from mtplxd.chat.grammar.relax import relax
from mtplxd.chat.grammar.sandbox import Zygote
from mtplxd.chat.json_schema import Inliner, Schema, closed, keywords
from mtplxd.chat.lark import Lark, any_of, literal
from mtplxd.chat.output.text_parser import ReplyFormat
from mtplxd.chat.tool_calls import harmony
from mtplxd.chat.tool_calls.prompted import Prompted
from mtplxd.checkpoints.vocabulary import Vocabulary
from mtplxd.errors import RequestError


class _UnenforceableError(RequestError):
    """A schema is invalid, or says something that a grammar cannot."""


class GrammarCompiler:
    """The compiler of one model's grammars. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, markup: str) -> None:
        """`markup` holds the added tokens that a grammar treats as text, such as call markers."""
        self._vocab_size, self._can_end = vocab_size, bool(vocabulary.eos_tokens)
        setup = partial(_sandbox_vocabulary, vocabulary, vocab_size, markup)
        self._zygote = Zygote(setup, vocabulary.encode)

    def compile(self, reply: ReplyFormat) -> tuple[Masks | None, Sequence[str]]:
        """The reply's masks, if it needs any, and the schemas' keywords that go unenforced.

        Raises RequestError for an invalid schema, or a strict one that cannot be enforced.
        """
        masks, dropped = self._compile_best(reply)
        used = {key for schema in reply.tools.values() for key, _ in keywords(schema)}
        if masks and reply.calls and (left_out := used & reply.calls.unenforced):
            dropped = sorted(left_out.union(dropped))
        return masks, dropped

    def _compile_best(self, reply: ReplyFormat) -> tuple[Masks | None, Sequence[str]]:
        if reply.forced:
            return self._compile_or_relax(reply)
        strict = any(name not in reply.relaxable for name in reply.tools)
        if not (reply.barred or strict or isinstance(reply.calls, Prompted)):
            return None, ()
        # The model may make no call at all, so a schema must not be why its request fails.
        with suppress(RequestError):
            return self._compile_or_relax(replace(reply, relaxable=reply.tools))
        try:
            names_only = {name: {"type": "object"} for name in reply.tools}
            return self._compile(replace(reply, tools=names_only)), ("parameters",)
        except RequestError:
            if reply.barred:
                raise
        return None, ("parameters",)

    def _compile_or_relax(self, reply: ReplyFormat) -> tuple[Masks, Sequence[str]]:
        with suppress(_UnenforceableError):
            return self._compile(reply), ()
        names, answer = [name for name in reply.tools if name in reply.relaxable], reply.answer
        schemas = [reply.tools[name] for name in names]
        if answer and not answer.strict:
            schemas.append(Inliner().inline(answer.schema))
        param = answer.param if answer else "tools"
        relaxed, dropped = relax(schemas, lambda some: _problems(self._new_masks(param), some))
        if answer and not answer.strict:
            answer = replace(answer, schema=relaxed.pop())
        tools = {**reply.tools, **dict(zip(names, relaxed, strict=True))}
        return self._compile(replace(reply, tools=tools, answer=answer)), sorted(dropped)

    def _compile(self, reply: ReplyFormat) -> Masks:
        answer = reply.answer
        masks = self._new_masks(answer.param if answer and not reply.must_call else "tools")
        checked = [(answer.schema, answer.param, "")] if answer else []
        checked += [(schema, "tools", f" of {name}") for name, schema in reply.tools.items()]
        problems = _problems(masks, [schema for schema, *_ in checked])
        for problem, (_, param, whose) in zip(problems, checked, strict=True):
            if problem:
                masks.close()
                message = f"The schema{whose} is invalid or unsupported: {problem}."
                raise _UnenforceableError(message, param=param, code="invalid_schema")
        return masks.compile(_source(reply))

    def _new_masks(self, param: str) -> Masks:
        if not self._can_end:
            raise RequestError("This model has no end token, so it cannot follow a schema.")
        return Masks(self._zygote.fork(), self._vocab_size, param)


def _source(reply: ReplyFormat) -> str:
    lark, choices = Lark(), []
    tools = {name: closed(parameters) for name, parameters in reply.tools.items()}
    if reply.calls and not reply.forced:
        return lark.source(reply.calls.free_grammar(lark, tools, reply.barred))
    if reply.answer and not reply.must_call:
        answer = lark.json(closed(reply.answer.schema), indented=True)
        choices.append(f"{harmony.JSON_HEADER} {answer}" if reply.channels else answer)
    if reply.calls and tools:
        choices.append(reply.calls.grammar(lark, tools, single=reply.single_call))
    start = any_of(choices)
    if thinking := reply.thinking:
        thought = lark.text_through(thinking.closer) + r" /\n{1,2}/?"
        if thinking.state == "open":
            start = f"{thought} {start}"
        elif thinking.state == "optional":
            start = rf"/\n/? ({literal(thinking.opener)} {thought})? {start}"
    return lark.source(start)


def _problems(masks: Masks, schemas: Sequence[Schema]) -> list[str | None]:
    """Why each schema cannot be enforced, or None if it can."""
    return masks.problems([(lark := Lark()).source(lark.json(schema)) for schema in schemas])


def _sandbox_vocabulary(
    vocabulary: Vocabulary, vocab_size: int, markup: str
) -> tuple[list[bytes], list[int]]:
    """Each token's bytes, and the end tokens. Markers are plain text, as they are to the parser."""
    special = {
        token
        for text, token in vocabulary.added.items()
        if text.startswith(("<", "[")) and text not in markup
    }
    # 0xFF, which no text holds, marks the tokens that a grammar never allows as text.
    token_bytes = [
        (token not in special and vocabulary.bytes_of(token)) or b"\xff<%d>" % token
        for token in range(vocab_size)
    ]
    return token_bytes, sorted(vocabulary.eos_tokens)
