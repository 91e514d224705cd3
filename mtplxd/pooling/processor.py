"""A request's texts to a pooling model's inputs, and its outputs to vectors and scores."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from mtplxd.checkpoints.pooling import PoolingConfig
from mtplxd.errors import RequestError
from mtplxd.models.protocols import Pooled, PoolingInput
from mtplxd.schema.pooling import EmbeddingRequest, PoolingBody, RerankRequest

# Tokenizing takes a hundred times a text's size in memory, so a long one is judged by its start.
_LETTERS_A_TOKEN = 128


class _Text(NamedTuple):
    """A text's first tokens, and how many it has in all."""

    tokens: list[int]
    length: int
    is_exact: bool = True


class _Run(NamedTuple):
    """A part of an input as the tokenizer frames it: one of the texts, or special tokens."""

    text: int | None
    tokens: list[Any]
    types: list[Any]


class PoolingProcessor:
    """The maker of one pooling model's inputs. Several threads may use it at once."""

    def __init__(self, config: PoolingConfig, tokenizer: Any, vocab_size: int, width: int) -> None:
        """`tokenizer` is of the tokenizers library, and `width` the size of a vector."""
        self._config, self._tokenizer = config, tokenizer
        self._vocab_size, self._width = vocab_size, width
        tokenizer.no_padding()
        tokenizer.no_truncation()
        sample = tokenizer.encode(*["a"] * (1 + (config.task == "rerank")))
        rows = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        self._frame = []
        for text, run in groupby(rows, lambda row: row[0]):
            _, tokens, types = map(list, zip(*run, strict=True))
            self._frame.append(_Run(text, tokens, types))
        self._specials = sample.sequence_ids.count(None)

    def inputs(self, body: EmbeddingRequest | RerankRequest, context: int) -> list[PoolingInput]:
        """Raises RequestError for a text that is too long, unless the request allows a cut."""
        if isinstance(body, RerankRequest):
            query = self._encode(body.query, context)
            return [
                self._join([query, self._encode(text, context)], f"documents[{i}]", body, context)
                for i, text in enumerate(body.documents)
            ]
        if (body.dimensions or 0) > self._width:
            raise RequestError.at("dimensions", f"this model's vectors have only {self._width}.")
        inputs = []
        for index, given in enumerate(body.input):
            param = f"input[{index}]"
            if isinstance(given, str):
                text = self._encode(given, context)
            else:
                text = self._unframe(given, param)
            inputs.append(self._join([text], param, body, context))
        return inputs

    def vectors(self, pooled: Pooled, dimensions: int | None) -> Pooled:
        vectors = pooled[:, :dimensions]
        if self._config.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def ranking(self, pooled: Pooled) -> list[tuple[int, float]]:
        """Each document's index and score, best first."""
        logits = pooled[:, 0].astype(np.float64)
        scores = np.exp(-np.logaddexp(0, -logits)) if self._config.normalize else logits
        return [(int(i), float(scores[i])) for i in np.argsort(-logits, kind="stable")]

    def _encode(self, text: str, context: int) -> _Text:
        text = self._config.prompt + text
        text = text.lower() if self._config.lower_case else text
        for part in (text[: _LETTERS_A_TOKEN * context], text):
            # Unlike `encode`, this lets go of the GIL.
            tokens = self._tokenizer.encode_batch_fast([part], add_special_tokens=False)[0].ids
            if len(part) == len(text) or len(tokens) > context:
                break
        length = len(tokens) * len(text) // len(part) if text else 0
        return _Text(tokens[:context], length, len(part) == len(text))

    def _unframe(self, tokens: list[int], param: str) -> _Text:
        """Token ids without their special tokens, which show that they are this model's ids."""
        first, last = (run.tokens * (run.text is None) for run in (self._frame[0], self._frame[-1]))
        end = len(tokens) - len(last)
        is_framed = tokens[: len(first)] == first and tokens[end:] == last and len(first) <= end
        if not (is_framed and all(0 <= token < self._vocab_size for token in tokens)):
            raise RequestError.at(
                param,
                f"these are not this model's token ids, which are below {self._vocab_size}, start "
                f"with {first} and end with {last}. Send text; in LangChain, set "
                "check_embedding_ctx_length=False.",
            )
        return _Text(tokens[len(first) : end], end - len(first))

    def _join(
        self, texts: list[_Text], param: str, body: PoolingBody, context: int
    ) -> PoolingInput:
        lengths = [text.length for text in texts]
        if (limit := body.limit(context)) is not None:
            lengths = _shortened(lengths, max(limit - self._specials, 1))
        if not 0 < (total := sum(lengths) + self._specials) <= context:
            about = "" if all(text.is_exact for text in texts) else "about "
            problem = (
                f"this has {about}{total} tokens{' with the query' * (len(texts) > 1)}, and the "
                f'maximum context length is {context}. Shorten it, or send "truncate": true.'
            )
            if total:
                raise RequestError.at(param, problem, "context_length_exceeded")
            raise RequestError.at(param, "this model needs a text that is not empty.")
        tokens, types = list[int](), list[int]()
        for index, ids, kinds in self._frame:
            tokens += ids if index is None else texts[index].tokens[: lengths[index]]
            types += kinds if index is None else kinds[:1] * lengths[index]
        return np.array([tokens, types], np.int32)


def _shortened(lengths: Sequence[int], room: int) -> list[int]:
    """The lengths that fit. Of two texts, the longer is cut first, as transformers does."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [shorter, longer] if lengths[0] <= lengths[1] else [longer, shorter]
