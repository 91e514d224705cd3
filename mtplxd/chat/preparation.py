"""A request body to what the engine runs, and the parser for what comes back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from mtplxd.chat.parser import Parser
from mtplxd.chat.sampling import choose_sampling, model_defaults
from mtplxd.chat.text import TextStream
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.engine.messages import Request
from mtplxd.schema.model import ModelInfo
from mtplxd.schema.requests import ChatRequest, CompletionRequest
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
        self._tokenizer = tokenizer
        self._vocabulary = Vocabulary(tokenizer, eos_tokens)
        self._defaults = model_defaults(generation_config)

    def prepare(
        self, body: ChatRequest | CompletionRequest, settings: Settings, request_id: str
    ) -> Prepared:
        """Raises RequestError."""
        if isinstance(body, ChatRequest):
            messages = [
                {"role": m.role, "content": "\n".join(p.text for p in m.content)}
                for m in body.messages
            ]
            prompt = self._vocabulary.encode(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True
                )
            )
            top_logprobs = body.top_logprobs if body.logprobs else None
        else:
            prompt = (
                self._vocabulary.encode(body.prompt, add_special_tokens=True)
                if isinstance(body.prompt, str)
                else body.prompt
            )
            top_logprobs = body.logprobs

        def text_stream() -> TextStream:
            return TextStream(self._vocabulary, body.stop, opens_text=isinstance(body, ChatRequest))

        request = Request(
            id=request_id,
            prompt=prompt,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            sampling=choose_sampling(body, settings, self._defaults, self._info.vocab_size),
            draft_block_size=body.draft_block_size,
            ignore_eos=body.ignore_eos,
            top_logprobs=top_logprobs,
            stop_rule=text_stream() if body.stop else None,
        )
        return Prepared(request, Parser(self._vocabulary, text_stream()))
