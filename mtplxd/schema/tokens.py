"""The bodies of llama.cpp's routes that show a prompt and its tokens."""

from pydantic import Field, StrictBool, StrictInt
from typing_extensions import TypedDict

from mtplxd.schema.base import Items, RequestBody


class TokenizeRequest(RequestBody):
    """The body of /tokenize."""

    content: str
    add_special: StrictBool = Field(False, description="Add the tokenizer's opening token.")
    parse_special: StrictBool = Field(True, description="Read special tokens in the text as such.")
    with_pieces: StrictBool = False


class DetokenizeRequest(RequestBody):
    """The body of /detokenize."""

    tokens: Items[StrictInt]


class TokenPiece(TypedDict):
    """A token with its text, or with its bytes if they are only a part of a character."""

    id: int
    piece: str | list[int]


def piece(token: int, spelling: bytes) -> TokenPiece:
    try:
        return TokenPiece(id=token, piece=spelling.decode())
    except UnicodeDecodeError:
        return TokenPiece(id=token, piece=list(spelling))


class Tokenized(TypedDict):
    """The reply of /tokenize."""

    tokens: list[int] | list[TokenPiece]


class Detokenized(TypedDict):
    """The reply of /detokenize."""

    content: str


class AppliedTemplate(TypedDict):
    """The reply of /apply-template."""

    prompt: str
