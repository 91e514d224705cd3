"""A request body to what the engine runs, and the parser for what comes back."""

import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mtplxd.chat.echo import Echo
from mtplxd.chat.grammar import Grammars
from mtplxd.chat.history import refuse_new_attachment
from mtplxd.chat.infill import infill_prompt
from mtplxd.chat.parser import Ending, Parser
from mtplxd.chat.reader import Layout
from mtplxd.chat.renderer import read_template
from mtplxd.chat.sampling import choose_sampling, model_defaults
from mtplxd.chat.shield import Shield
from mtplxd.chat.template import Prompt, Template
from mtplxd.chat.tooling import Enforcement, enforce, offered_tools
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.engine.request import Request
from mtplxd.errors import RequestError
from mtplxd.schema.base import MAX_CHOICES, ConversationRequest, refuse_long_history
from mtplxd.schema.conversation import Conversation, Tool
from mtplxd.schema.model import ModelInfo
from mtplxd.schema.requests import CompletionRequest
from mtplxd.settings import Settings

Body = ConversationRequest | CompletionRequest

# Echoed log probabilities wait in memory until their reply is whole.
MAX_ECHOED_LOGPROBS = 1_000_000


class TooLongError(RequestError):
    def __init__(self, tokens: int, limit: int, param: str, *, exact: bool = True) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens, the reply included, "
            f"and the prompt has {'' if exact else 'about '}{tokens} tokens. Shorten it.",
            param=param,
            code="context_length_exceeded",
        )
        self.tokens, self.limit = tokens, limit


@dataclass(frozen=True)
class Prepared:
    request: Request
    parser: Parser
    unenforced: Sequence[str] = ()  # keywords of the request's schemas


@dataclass(frozen=True)
class _Speech:
    """A template, and the grammars that know its markers."""

    template: Template | None
    grammars: Grammars


@dataclass(frozen=True)
class _Start:
    """One prompt, and how to read its replies."""

    tokens: Sequence[int]
    layout: Layout
    boundaries: Sequence[int] = ()
    end_tokens: Collection[int] = field(default_factory=set)
    opens_text: bool = False
    text: str | None = None


class Chat:
    """One for each loaded model. Its methods may run on several threads at once."""

    def __init__(
        self,
        tokenizer: Any,
        info: ModelInfo,
        eos_tokens: Collection[int],
        generation_config: Mapping[str, Any],
    ) -> None:
        self._tokenizer = tokenizer
        self._info = info
        self._eos_tokens = eos_tokens
        self._defaults = model_defaults(generation_config)
        self._vocabulary = Vocabulary(tokenizer, eos_tokens)
        self._shield = Shield(self._vocabulary, "")
        self._speeches: dict[Path | None, _Speech] = {}
        self._probing = threading.Lock()
        self._speech(None)

    def prepare(self, body: Body, settings: Settings, request_id: str) -> Prepared:
        """The first choice. Raises RequestError for a request that this model cannot serve."""
        return self.prepare_all(body, settings, request_id)[0]

    def prepare_all(self, body: Body, settings: Settings, request_id: str) -> list[Prepared]:
        """`n` choices for each prompt, in the order of their indices."""
        sampling = choose_sampling(body, settings, self._defaults, self._info.vocab_size)
        speech = self._speech(settings.chat_template)
        if isinstance(body, CompletionRequest):
            starts, tools, answer = self._texts(body), [], body.answer()
        else:
            conversation = _settled(body.conversation())
            tools, answer = offered_tools(conversation), conversation.answer
            starts = [self._conversation(speech, conversation, tools, settings)]
        layout = starts[0].layout
        if body.ignore_eos and layout.forced:
            raise RequestError(
                "ignore_eos: a reply that follows a schema must be able to end.", param="ignore_eos"
            )
        held = Enforcement() if body.ignore_eos else enforce(speech.grammars, layout, tools, answer)
        limits = (body.max_completion_tokens, body.max_tokens, settings.max_reply_tokens)
        shared = Request(
            id=request_id,
            prompt=(),
            max_tokens=next((limit for limit in limits if limit is not None), None),
            draft_block_size=body.draft_block_size,
            ignore_eos=body.ignore_eos,
            top_logprobs=body.rivals(),
            priority=body.priority,
        )
        choices: list[Prepared] = []
        for start in starts:
            for number in range(body.n):
                seed = None if sampling.seed is None else (sampling.seed + number) % 2**64
                request = replace(
                    shared,
                    id=f"{request_id}-{len(choices)}" if choices else request_id,
                    sampling=replace(sampling, seed=seed),
                    grammar=held.masks.copy() if held.masks and choices else held.masks,
                )
                choices.append(Prepared(*self._choice(body, start, request), held.unenforced))
        return choices

    def count_tokens(self, body: ConversationRequest, settings: Settings) -> int:
        """The length of the prompt. Far past the context, an estimate."""
        conversation = _settled(body.conversation())
        speech, tools = self._speech(settings.chat_template), offered_tools(conversation)
        try:
            return len(self._conversation(speech, conversation, tools, settings).tokens)
        except TooLongError as error:
            return error.tokens

    def _speech(self, file: Path | None) -> _Speech:
        with self._probing:
            if file not in self._speeches:
                template, source = None, read_template(file) if file else None
                if source or self._tokenizer.has_chat_template:
                    template = Template(self._tokenizer, self._vocabulary, self._info.id, source)
                # Added tokens that are only text, such as Gemma's HTML tags, stay allowed.
                controls = (template.shield if template else self._shield).controls
                markup = "".join(self._vocabulary.added.keys() - controls)
                markup += template.markup if template else ""
                size = self._info.vocab_size
                grammars = Grammars(self._vocabulary, size, self._eos_tokens, markup)
                self._speeches[file] = _Speech(template, grammars)
            return self._speeches[file]

    def _choice(self, body: Body, start: _Start, request: Request) -> tuple[Request, Parser]:
        echo, end_tokens = None, {*start.end_tokens, *body.stop_token_ids}
        if isinstance(body, CompletionRequest) and body.echo:
            scored = body.logprobs is not None
            echo = Echo(self._vocabulary, start.tokens, start.text, scored=scored)
            if scored:
                request = replace(request, on_prompt=echo.on_prompt, ignore_eos=True)
                # Harnesses drop the last entry as the reply's, so an end token needs one too.
                end_tokens |= set(() if body.ignore_eos else self._eos_tokens)
            elif request.max_tokens == 0:
                request = replace(request, on_prompt=lambda _: None, top_logprobs=0)
        ending = Ending(body.stop, body.include_stop_str_in_output, end_tokens)
        rule, parser = (
            Parser(self._vocabulary, start.layout, ending, opens_text=start.opens_text)
            for _ in range(2)
        )
        parser.echo = echo
        may_stop = body.stop or end_tokens or start.layout.single_call or start.layout.channels
        request = replace(
            request,
            prompt=start.tokens,
            boundaries=start.boundaries,
            stop_rule=rule if may_stop else None,
        )
        return request, parser

    def _conversation(
        self, speech: _Speech, conversation: Conversation, tools: list[Tool], settings: Settings
    ) -> _Start:
        template = speech.template
        if template is None:
            raise RequestError(
                f"{self._info.id} has no chat template. Send plain text to /v1/completions or "
                "with `mtplxd generate --raw`, set chat_template, or load its instruct version.",
                param=conversation.param,
            )
        prompt = template.render(conversation, tools, settings.thinking)
        tokens = self._tokens(prompt.text, conversation.param)
        return _Start(
            tokens,
            _layout(template, prompt, conversation, tools),
            template.boundaries(prompt.text, tokens),
            set(template.turn_ends) - set(self._eos_tokens),
            opens_text=not prompt.continued,
        )

    def _texts(self, body: CompletionRequest) -> list[_Start]:
        prompts, answer = body.prompts(), body.answer()
        if len(prompts) * body.n > MAX_CHOICES:
            raise RequestError(f"n: ask for at most {MAX_CHOICES} replies in all.", param="n")
        if body.max_tokens == 0 and not body.echo:
            raise RequestError(
                "max_tokens: give 1 or more, or set echo.", param="max_tokens", code="invalid_value"
            )
        layout, starts = Layout(answer=answer.schema if answer else None), []
        for prompt in prompts:
            ends: set[int] = set()
            if body.suffix:
                if body.echo or not isinstance(prompt, str):
                    raise RequestError(
                        "suffix: give the prompt as text, without echo.", param="suffix"
                    )
                prompt, ends = infill_prompt(self._vocabulary, *self._shield((prompt, body.suffix)))
            text = prompt if isinstance(prompt, str) else None
            starts.append(_Start(self._tokens(prompt, "prompt"), layout, (), ends, text=text))
        if body.echo and body.logprobs is not None:
            entries = sum(len(start.tokens) for start in starts) * body.n * (1 + body.logprobs)
            if entries > MAX_ECHOED_LOGPROBS:
                raise RequestError(
                    f"echo: this asks for {entries:,} log probabilities, and the most is "
                    f"{MAX_ECHOED_LOGPROBS:,}. Send fewer prompts, or a lower logprobs.",
                    param="echo",
                )
        return starts

    def _tokens(self, prompt: str | list[int], param: str) -> list[int]:
        limit, size = self._info.context_length, self._info.vocab_size
        tokens: list[int] | int
        if isinstance(prompt, str):
            # A template writes the opening token itself.
            opens = param == "prompt"
            tokens = self._vocabulary.encode_within(prompt, limit, add_special_tokens=opens)
        else:
            tokens = prompt
        if isinstance(tokens, int):
            raise TooLongError(tokens, limit, param, exact=False)
        if len(tokens) >= limit:
            raise TooLongError(len(tokens), limit, param)
        if not tokens:
            raise RequestError("The prompt is empty.", param=param)
        if min(tokens) < 0 or max(tokens) >= size:
            raise RequestError(f"This model's token ids run from 0 to {size - 1}.", param=param)
        return tokens


def _settled(conversation: Conversation) -> Conversation:
    """Refuse what no template could serve, and decide whether a last reply may be continued."""
    param = conversation.param
    if not conversation.turns:
        raise RequestError(f"{param}: give at least one message.", param=param)
    refuse_long_history(len(conversation.turns), param)
    refuse_new_attachment(conversation.turns)
    if conversation.answer is None and conversation.tool_mode != "required":
        return conversation
    if conversation.continues:
        raise RequestError(
            "continue_final_message: a schema or a forced call applies from a reply's start; "
            "leave out one or the other.",
            param="continue_final_message",
        )
    return replace(conversation, continues=False)


def _layout(
    template: Template, prompt: Prompt, conversation: Conversation, tools: list[Tool]
) -> Layout:
    forced = conversation.forced_tool
    callable_tools = [tool for tool in tools if forced in (None, tool.name)]
    return Layout(
        thinking=prompt.thinking,
        channels=template.channels,
        syntax=template.syntax if tools else None,
        tools={tool.name: {**tool.parameters, "type": "object"} for tool in callable_tools},
        freeform={tool.name for tool in tools if tool.freeform},
        must_call=conversation.tool_mode == "required",
        single_call=bool(tools) and (forced is not None or not conversation.parallel_calls),
        answer=conversation.answer.schema if conversation.answer else None,
    )
