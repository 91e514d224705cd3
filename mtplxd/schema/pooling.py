"""The bodies and replies of /v1/embeddings and /v1/rerank."""

from typing import Annotated, ClassVar, Literal, NotRequired

from pydantic import BeforeValidator, Field, StrictBool, StrictInt
from typing_extensions import TypedDict

from mtplxd.schema.base import Items, RequestBody

MAX_INPUTS = 2048


def _as_list(value: object) -> object:
    """A lone text, or one text's token ids."""
    is_ids = isinstance(value, list) and bool(value) and isinstance(value[0], int)
    return [value] if is_ids or isinstance(value, str) else value


def _document(value: object) -> object:
    return value["text"] if isinstance(value, dict) and value.keys() == {"text"} else value


class PoolingBody(RequestBody):
    """The fields that both requests have."""

    truncate: StrictBool = Field(False, description="Cut what is too long, and do not refuse it.")
    truncate_prompt_tokens: StrictInt | None = Field(
        None, ge=-1, description="The same, to so many tokens. -1 is the model's context."
    )

    def limit(self, context: int) -> int | None:
        """The length to which inputs are cut, if they are."""
        if (tokens := self.truncate_prompt_tokens or 0) > 0:
            return min(tokens, context)
        return context if self.truncate or tokens else None


class EmbeddingRequest(PoolingBody):
    """The body of /v1/embeddings."""

    unions: ClassVar = {"input": f"give 1 to {MAX_INPUTS} texts, or as many lists of token ids"}

    input: Annotated[
        Items[str | Annotated[Items[StrictInt], Field(min_length=1)]],
        Field(min_length=1, max_length=MAX_INPUTS),
        BeforeValidator(_as_list, json_schema_input_type=str | list[str | int | list[int]]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = Field(None, ge=1, description="Keep only the first so many.")


class RerankRequest(PoolingBody):
    """The body of /v1/rerank."""

    query: str
    documents: Annotated[
        Items[Annotated[str, BeforeValidator(_document)]],
        Field(min_length=1, max_length=MAX_INPUTS),
    ]
    top_n: StrictInt = Field(0, ge=0, description="The results to give, and 0 for all.")
    return_documents: StrictBool = False


class PoolingUsage(TypedDict):
    """The tokens of all inputs."""

    prompt_tokens: int
    total_tokens: int


class Embedding(TypedDict):
    """One input's vector. As base64, it is of little-endian float32."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    """The reply of /v1/embeddings."""

    object: Literal["list"]
    model: str
    usage: PoolingUsage
    data: list[Embedding]


class RerankResult(TypedDict):
    """One document's score."""

    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class Ranking(TypedDict):
    """The reply of /v1/rerank, with the best document first."""

    id: str
    model: str
    usage: PoolingUsage
    results: list[RerankResult]
