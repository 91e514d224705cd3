"""A token's log probabilities, with the text of each token."""

from mtplxd.chat.deltas import Logprob
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.engine.request import Token

# OpenAI's stand-in for minus infinity, which JSON cannot hold.
_IMPOSSIBLE = -9999.0


def entry_of(token: Token, vocabulary: Vocabulary) -> Logprob:
    data = vocabulary.bytes_of(token.id)
    return Logprob(
        data.decode(errors="replace") or vocabulary.name_of(token.id),
        None if token.logprob is None else max(_IMPOSSIBLE, token.logprob),
        list(data),
        tuple(entry_of(Token(*rival), vocabulary) for rival in token.top_logprobs),
    )
