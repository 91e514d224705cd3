"""A parsed request body to the engine's `Request`, and to the parser of that request's output."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from mtplxd.chat.escaping import Escaper
from mtplxd.chat.grammar.compiler import GrammarCompiler
from mtplxd.chat.grammar.masks import Masks
from mtplxd.chat.images import ImageReader, Picture, without_gaps
from mtplxd.chat.json_schema import Inliner, keywords
from mtplxd.chat.output.parser import Detokenizer, Echo, ReplyParser
from mtplxd.chat.output.text_parser import ReplyFormat, StopStrings, TextParser
from mtplxd.chat.prompt.infill import infill_prompt
from mtplxd.chat.prompt.template import load_template
from mtplxd.chat.sampling import choose_sampling, model_defaults
from mtplxd.chat.thinking_budget import ThinkingBudget
from mtplxd.checkpoints.pooling import writes_no_text
from mtplxd.checkpoints.vocabulary import CUT, Vocabulary
from mtplxd.engine.request import Grammar, PromptImage, Request
from mtplxd.errors import RequestError
from mtplxd.schema.base import MAX_CHOICES, ConversationRequest, refuse_long_history
from mtplxd.schema.conversation import Answer, Conversation, Turn
from mtplxd.schema.images import IMAGE_MARK
from mtplxd.schema.model import ModelInfo
from mtplxd.schema.requests import CompletionRequest
from mtplxd.schema.tokens import TokenizeRequest, TokenPiece, piece
from mtplxd.settings import Settings

Body = ConversationRequest | CompletionRequest

# Echoed log probabilities wait in memory until their reply is whole.
MAX_ECHOED_LOGPROBS = 1_000_000
MAX_TOKENIZED = 65_536  # or the context, if that is longer


class TooLongError(RequestError):
    """A prompt that does not fit the model's context."""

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
    """One choice of a request, ready for the engine."""

    request: Request
    parser: ReplyParser
    echo: Echo | None
    unenforced: Sequence[str]  # keywords of the request's schemas
    masks: Masks | None

    def close(self) -> None:
        """End the grammar's sandbox, if there is one."""
        if self.masks:
            self.masks.close()


@dataclass(frozen=True)
class _Prompt:
    """A tokenized prompt, and what its replies' parsers need to know."""

    tokens: Sequence[int]
    reply: ReplyFormat
    stop_tokens: Collection[int]
    boundaries: Sequence[int] = ()
    opens_text: bool = False  # The reply starts a text, and does not continue one.
    text: str | None = None  # unless the prompt was given as tokens
    images: Sequence[PromptImage] = ()


class ChatProcessor:
    """The maker of one model's engine requests. Several threads may use it at once."""

    def __init__(self, model: Any, template_file: Path | None = None) -> None:
        """Index the vocabulary of a `ModelLifecycle` or `LoadedModel`, and probe its template."""
        self._info: ModelInfo = model.info
        self._vocabulary = vocabulary = Vocabulary(model.tokenizer, model.eos_tokens)
        self._defaults = model_defaults(model.generation_config)
        self._escape = Escaper(vocabulary, "")
        vision, on_gpu = model.image_processor, not self._info.backend.startswith("cpu")
        self._images = ImageReader(vision, on_gpu=on_gpu) if vision else None
        template = load_template(vocabulary, template_file, vision.placeholder if vision else "")
        self.template = template  # None for a base model
        # Added tokens that are only text, such as Gemma's HTML tags, stay allowed.
        special = (template.escape if template else self._escape).special_tokens
        markup = "".join(vocabulary.added.keys() - special) + (template.markup if template else "")
        self._compiler = GrammarCompiler(vocabulary, self._info.vocab_size, markup)

    def prepare(self, body: Body, settings: Settings, request_id: str) -> Prepared:
        """The first choice of `prepare_all`."""
        return self.prepare_all(body, settings, request_id)[0]

    def prepare_all(self, body: Body, settings: Settings, request_id: str) -> list[Prepared]:
        """`n` choices for each prompt. Raises RequestError if this model cannot serve them."""
        if (info := self._info).task != "generate":
            raise RequestError.at("model", writes_no_text(info.id, info.task), "wrong_model")
        if isinstance(body, CompletionRequest):
            prompts = self._text_prompts(body)
        else:
            prompts = [self._chat_prompt(body, settings)]
        reply, defaults = prompts[0].reply, self._defaults
        if reply.calls or reply.answer:  # Edits and JSON repeat text, which prose's penalty fights.
            defaults = defaults.get("for_code", defaults)
        self._check_ids(body.logit_bias, "logit_bias")
        sampling = choose_sampling(body, settings, defaults, self._info.vocab_size)
        if body.ignore_eos and reply.forced:
            raise RequestError.at(
                "ignore_eos", "a reply that follows a schema must be able to end."
            )
        masks, unenforced = (None, ()) if body.ignore_eos else self._compiler.compile(reply)
        limits = (body.max_completion_tokens, body.max_tokens, settings.max_reply_tokens)
        choices: list[Prepared] = []
        for prompt, number in product(prompts, range(body.n)):
            seed = None if sampling.seed is None else (sampling.seed + number) % 2**64
            own = masks.for_choice(len(choices)) if masks else None
            request = Request(
                id=f"{request_id}-{len(choices)}" if choices else request_id,
                prompt=prompt.tokens,
                max_tokens=next((limit for limit in limits if limit is not None), None),
                sampling=replace(sampling, seed=seed),
                draft_block_size=body.draft_block_size,
                ignore_eos=body.ignore_eos,
                top_logprobs=body.num_top_logprobs(),
                grammar=self._within_budget(own, reply, body, settings),
                boundaries=prompt.boundaries,
                priority=body.priority,
                images=prompt.images,
            )
            choices.append(Prepared(*self._with_parser(body, prompt, request), unenforced, own))
        return choices

    def count_tokens(self, body: ConversationRequest, settings: Settings) -> int:
        """The length of the prompt. Far past the context, an estimate."""
        try:
            return len(self._chat_prompt(body, settings).tokens)
        except TooLongError as error:
            return error.tokens

    def apply_template(self, body: ConversationRequest, settings: Settings) -> str:
        return str(self._chat_prompt(body, settings).text).replace(CUT, "")

    def tokenize(self, body: TokenizeRequest) -> list[int] | list[TokenPiece]:
        vocabulary, most = self._vocabulary, max(self._info.context_length, MAX_TOKENIZED)
        if estimate := vocabulary.estimate_if_over(body.content, most):
            problem = f"it has about {estimate:,} tokens; send it in parts of up to {most:,}."
            raise RequestError.at("content", problem, "context_length_exceeded")
        text = body.content if body.parse_special else self._escape(body.content)
        tokens = vocabulary.encode(text, add_special_tokens=body.add_special)
        return [piece(t, vocabulary.spelling_of(t)) for t in tokens] if body.with_pieces else tokens

    def detokenize(self, tokens: list[int]) -> str:
        self._check_ids(tokens, "tokens")
        return str(self._vocabulary.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _within_budget(
        self, masks: Masks | None, reply: ReplyFormat, body: Body, settings: Settings
    ) -> Grammar | None:
        asked = body.thinking_budget if isinstance(body, ConversationRequest) else None
        budget = settings.thinking_budget if asked is None else asked
        if budget is None or budget < 0 or not reply.thinking:
            return masks
        return ThinkingBudget(budget, reply, self._vocabulary, self._info.vocab_size, masks)

    def _chat_prompt(self, body: ConversationRequest, settings: Settings) -> _Prompt:
        conversation = _validated(body.conversation())
        if pictures := self._pictures(body, settings):
            conversation = without_gaps(conversation)
        if (template := self.template) is None:
            raise RequestError(
                f"{self._info.id} has no chat template. Send plain text to /v1/completions or "
                "with `mtplxd generate --raw`, set chat_template, or load its instruct version.",
                param=conversation.param,
            )
        allowed = () if conversation.tool_mode == "none" else conversation.allowed_tools
        tools = [tool for tool in conversation.tools if allowed is None or tool.name in allowed]
        if tools and not template.call_format.frame:  # No mask can hold such calls to some tools.
            conversation = replace(conversation, tools=tools)
        text, thinking, continued = template.render(conversation, settings.thinking)
        text, tokens, images = self._with_images(text, pictures, conversation.param)
        reply = ReplyFormat(
            thinking=thinking,
            channels=template.capabilities.channels,
            calls=template.call_format if conversation.tools else None,
            tools={tool.name: {**tool.parameters, "type": "object"} for tool in tools},
            barred={tool.name for tool in conversation.tools} - {tool.name for tool in tools},
            freeform={tool.name for tool in tools if tool.freeform},
            relaxable={tool.name for tool in tools if not tool.strict},
            must_call=conversation.tool_mode == "required",
            single_call=bool(tools) and not conversation.parallel_calls,
            answer=conversation.answer,
        )
        boundaries = template.boundaries(text, tokens)
        return _Prompt(tokens, reply, template.stop_tokens, boundaries, not continued, text, images)

    def _pictures(self, body: ConversationRequest, settings: Settings) -> dict[str, Picture]:
        if not (parts := body.images()):
            return {}
        if self._images is None:
            problem = f"{self._info.id} takes no images: {self._info.why_no_vision}."
            raise RequestError.at(next(iter(parts)), problem, "unsupported_image")
        return self._images.read(parts, settings.max_image_tokens)

    def _with_images(
        self, text: str, pictures: Mapping[str, Picture], param: str
    ) -> tuple[str, list[int], list[PromptImage]]:
        """A rendered prompt and its tokens, with each image's in place of its mark."""
        if not (pictures and self._images):
            return text, self._tokenize(text, param), []
        pieces = IMAGE_MARK.split(text)
        shown = [pictures[piece] for piece in pieces[1::2] if piece in pictures]
        if (least := sum(each.layout.tokens for each in shown)) >= self._info.context_length:
            raise TooLongError(least, self._info.context_length, param, exact=False)
        text = "".join(pictures[p].layout.text if p in pictures else p for p in pieces)
        tokens = self._tokenize(text, param)
        self._images.verify(shown)
        token = self._vocabulary.added.get(self._images.processor.token)
        rows = [index for index, each in enumerate(tokens) if each == token]
        return text, tokens, self._images.place(shown, rows)

    def _text_prompts(self, body: CompletionRequest) -> list[_Prompt]:
        if len(body.prompts()) * body.n > MAX_CHOICES:
            raise RequestError.at("n", f"ask for at most {MAX_CHOICES} replies in all.")
        if body.max_tokens == 0 and not body.echo:
            raise RequestError.at("max_tokens", "give 1 or more, or set echo.", "invalid_value")
        reply, prompts = ReplyFormat(answer=body.answer()), []
        for given in body.prompts():
            stop_tokens: set[int] = set()
            if body.suffix:
                if body.echo or not isinstance(given, str):
                    raise RequestError.at("suffix", "give the prompt as text, without echo.")
                prefix, suffix = self._escape((given, body.suffix))
                given, stop_tokens = infill_prompt(self._vocabulary, prefix, suffix)
            text = given if isinstance(given, str) else None
            prompts.append(_Prompt(self._tokenize(given, "prompt"), reply, stop_tokens, text=text))
        if body.echo and body.logprobs is not None:
            entries = sum(len(prompt.tokens) for prompt in prompts) * body.n * (1 + body.logprobs)
            if entries > MAX_ECHOED_LOGPROBS:
                raise RequestError.at(
                    "echo",
                    f"this asks for {entries:,} log probabilities, and the most is "
                    f"{MAX_ECHOED_LOGPROBS:,}. Send fewer prompts, or a lower logprobs.",
                )
        return prompts

    def _tokenize(self, prompt: str | list[int], param: str) -> list[int]:
        limit = self._info.context_length
        if isinstance(prompt, str):
            if estimate := self._vocabulary.estimate_if_over(prompt, limit):
                raise TooLongError(estimate, limit, param, exact=False)
            # A chat template writes the opening token itself.
            prompt = self._vocabulary.encode(prompt, add_special_tokens=param == "prompt")
        if len(prompt) >= limit:
            raise TooLongError(len(prompt), limit, param)
        if not prompt:
            raise RequestError("The prompt is empty.", param=param)
        self._check_ids(prompt, param)
        return prompt

    def _check_ids(self, tokens: Collection[int], param: str) -> None:
        size = self._info.vocab_size
        if tokens and (min(tokens) < 0 or max(tokens) >= size):
            raise RequestError.at(param, f"this model's token ids run from 0 to {size - 1}.")

    def _with_parser(
        self, body: Body, prompt: _Prompt, request: Request
    ) -> tuple[Request, ReplyParser, Echo | None]:
        """The request with its stop rule, and the parsers of its output."""
        echo, stop_tokens = None, {*prompt.stop_tokens, *body.stop_token_ids}
        if isinstance(body, CompletionRequest) and body.echo:
            scored = body.logprobs is not None
            echo = Echo(self._vocabulary, prompt.tokens, prompt.text, scored=scored)
            if scored:
                request = replace(request, on_prompt=echo.tokens.extend, ignore_eos=True)
                # Harnesses drop the last entry as the reply's, so an end token needs one too.
                stop_tokens |= set(() if body.ignore_eos else self._vocabulary.eos_tokens)
            elif request.max_tokens == 0:
                request = replace(request, on_prompt=lambda _: None, top_logprobs=0)

        def new_parser() -> ReplyParser:
            detokenizer = Detokenizer(self._vocabulary, opens_text=prompt.opens_text)
            stops = StopStrings(body.stop, keep=body.include_stop_str_in_output)
            return ReplyParser(detokenizer, TextParser(prompt.reply, stops), stop_tokens)

        if body.stop or stop_tokens or prompt.reply.single_call or prompt.reply.channels:
            request = replace(request, stop_rule=new_parser())
        return request, new_parser(), echo


def _validated(conversation: Conversation) -> Conversation:
    """Refuse what no template could serve, and make the schemas ready to show."""
    param, tools, allowed = conversation.param, conversation.tools, conversation.allowed_tools
    if not conversation.turns:
        raise RequestError.at(param, "give at least one message.")
    refuse_long_history(len(conversation.turns), param)
    if conversation.answer or conversation.tool_mode == "required":
        if conversation.continues:
            raise RequestError.at(
                "continue_final_message",
                "a schema or a forced call applies from a reply's start; "
                "leave out one or the other.",
            )
        conversation = replace(conversation, continues=False)
    if unknown := sorted(set(allowed or ()) - {tool.name for tool in tools}):
        raise RequestError.at("tool_choice", f"{unknown[0][:128]} is not in tools.")
    if conversation.tool_mode == "required" and not (tools if allowed is None else allowed):
        raise RequestError.at("tool_choice", "a call is required, so give tools.")
    if conversation.answer:
        conversation = replace(
            conversation, turns=_with_schema(conversation.turns, conversation.answer)
        )
    inline = Inliner().inline
    return replace(conversation, tools=[replace(t, parameters=inline(t.parameters)) for t in tools])


def _with_schema(turns: Sequence[Turn], answer: Answer) -> Sequence[Turn]:
    """A grammar conveys no descriptions, so a schema that has any follows the last question."""
    schema = {**answer.schema}
    if answer.description:
        schema["description"] = f"{answer.description}\n{schema.get('description', '')}".strip()
    if not any(key == "description" and value for key, value in keywords(schema)):
        return turns
    at = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
    text = (
        f"{turns[at].text}\n\nJSON Schema of the answer: {json.dumps(schema, ensure_ascii=False)}"
    )
    return [*turns[:at], replace(turns[at], text=text), *turns[at + 1 :]]
