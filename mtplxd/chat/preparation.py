"""A request body to what the engine runs, and the parser for what comes back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtplxd.chat.calls.schemas import Schema
from mtplxd.chat.grammar import Grammars
from mtplxd.chat.parser import Parser
from mtplxd.chat.reader import Layout
from mtplxd.chat.sampling import choose_sampling, model_defaults
from mtplxd.chat.template import Template
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.engine.messages import Request
from mtplxd.errors import RequestError
from mtplxd.schema.model import ModelInfo
from mtplxd.schema.requests import ChatRequest, CompletionRequest, NamedToolChoice, ResponseFormat
from mtplxd.settings import Settings


@dataclass(frozen=True)
class Prepared:
    request: Request
    parser: Parser


class Chat:
    """One for each loaded model. `prepare` may run on several threads at once."""

    def __init__(
        self,
        tokenizer: Any,
        info: ModelInfo,
        eos_tokens: Collection[int],
        generation_config: Mapping[str, Any],
    ) -> None:
        self._info = info
        self._defaults = model_defaults(generation_config)
        self._vocabulary = Vocabulary(tokenizer, eos_tokens)
        self._template = (
            Template(tokenizer, self._vocabulary) if tokenizer.has_chat_template else None
        )
        markup = self._template.markup if self._template else ""
        self._grammars = Grammars(self._vocabulary, info.vocab_size, eos_tokens, markup)

    def prepare(
        self, body: ChatRequest | CompletionRequest, settings: Settings, request_id: str
    ) -> Prepared:
        """Raises RequestError for a request that this model cannot serve."""
        sampling = choose_sampling(body, settings, self._defaults, self._info.vocab_size)
        if isinstance(body, ChatRequest):
            prompt, boundaries, layout = self._conversation(body, settings)
            top_logprobs = body.top_logprobs if body.logprobs else None
        else:
            prompt, boundaries = self._tokens(body.prompt, "prompt"), []
            layout, top_logprobs = (
                Layout(answer=_answer_schema(body.response_format)),
                body.logprobs,
            )
        grammar = self._grammars.compile(layout)
        if grammar and body.ignore_eos:
            raise RequestError(
                "ignore_eos: a reply that follows a schema must be able to end.", param="ignore_eos"
            )

        def parser() -> Parser:
            is_chat = isinstance(body, ChatRequest)
            return Parser(self._vocabulary, layout, body.stop, opens_text=is_chat)

        request = Request(
            id=request_id,
            prompt=prompt,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            sampling=sampling,
            draft_block_size=body.draft_block_size,
            ignore_eos=body.ignore_eos,
            top_logprobs=top_logprobs,
            stop_rule=parser() if body.stop or layout.single_call else None,
            grammar=grammar,
            boundaries=boundaries,
            priority=body.priority,
        )
        return Prepared(request, parser())

    def _conversation(
        self, body: ChatRequest, settings: Settings
    ) -> tuple[Sequence[int], list[int], Layout]:
        template = self._template
        if template is None:
            raise RequestError(
                f"{self._info.id} has no chat template. Send plain text to /v1/completions or "
                "with `mtplxd generate --raw`, or load the model's instruct version.",
                param="messages",
            )
        callable_tools = _callable_tools(body)
        if callable_tools and not (template.shows_tools and template.syntax):
            problem = "an unknown call syntax" if template.shows_tools else "no place for tools"
            raise RequestError(
                f"The chat template of {self._info.id} has {problem}. "
                "Leave out tools, or load a model that is trained to call them.",
                param="tools",
            )
        text = template.render(body, body.tools if callable_tools else [], settings.thinking)
        prompt = self._tokens(text, "messages")
        named = isinstance(body.tool_choice, NamedToolChoice)
        layout = Layout(
            thinking=template.thinking_after(text),
            syntax=template.syntax if callable_tools else None,
            tools=callable_tools,
            must_call=named or body.tool_choice == "required",
            single_call=bool(callable_tools) and (named or not body.parallel_tool_calls),
            answer=_answer_schema(body.response_format),
        )
        return prompt, template.boundaries(text, prompt), layout

    def _tokens(self, prompt: str | list[int], param: str) -> list[int]:
        limit, size = self._info.context_length, self._info.vocab_size
        tokens: list[int] | None
        if not isinstance(prompt, str):
            tokens = prompt
        elif self._vocabulary.surely_exceeds(prompt, limit):
            tokens = None
        else:
            # A template writes the opening token itself.
            tokens = self._vocabulary.encode(prompt, add_special_tokens=param == "prompt")
        if tokens is None or len(tokens) >= limit:
            length = f"over {limit}" if tokens is None else len(tokens)
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, the reply included, "
                f"and the prompt has {length} tokens. Shorten it.",
                param=param,
                code="context_length_exceeded",
            )
        if not tokens:
            raise RequestError("The prompt is empty.", param=param)
        if min(tokens) < 0 or max(tokens) >= size:
            raise RequestError(f"This model's token ids run from 0 to {size - 1}.", param=param)
        return tokens


def _callable_tools(body: ChatRequest) -> dict[str, Schema]:
    """The parameters of each tool that the reply may call."""
    tools: dict[str, Schema] = {
        tool.function.name: {**tool.function.parameters, "type": "object"} for tool in body.tools
    }
    if isinstance(body.tool_choice, NamedToolChoice):
        name = body.tool_choice.function.name
        if name not in tools:
            raise RequestError(f"tool_choice: {name} is not in tools.", param="tool_choice")
        return {name: tools[name]}
    if body.tool_choice == "required" and not tools:
        raise RequestError('tool_choice: "required" needs tools.', param="tool_choice")
    return {} if body.tool_choice == "none" else tools


def _answer_schema(response_format: ResponseFormat | None) -> Schema | None:
    if response_format is None or response_format.type == "text":
        return None
    if response_format.type == "json_schema" and response_format.json_schema:
        return response_format.json_schema.definition
    return {"type": "object"}
