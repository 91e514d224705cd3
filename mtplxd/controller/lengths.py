"""How much longer a reply can be trusted to go on, from the lengths of earlier replies."""

from collections import defaultdict, deque

# The share of replies that may end sooner than they were trusted to.
RISK = 0.2
REMEMBERED, ENOUGH = 32, 4  # replies to prompts of one band of length
SHORT_PROMPT = 256  # each doubling beyond this is a band
LEAST_LEFT = 8


class ReplyLengths:
    """The lengths of recent replies, by length of prompt."""

    def __init__(self) -> None:
        self._bands: defaultdict[int, deque[int]] = defaultdict(lambda: deque(maxlen=REMEMBERED))

    def observe(self, prompt_tokens: int, reply_tokens: int) -> None:
        self._band(prompt_tokens).append(reply_tokens)

    def left(self, prompt_tokens: int, written: int) -> int:
        """The further tokens that most replies get once they have come this far."""
        further = sorted(each - written for each in self._band(prompt_tokens) if each > written)
        if len(further) >= ENOUGH:
            return further[int(RISK * len(further))]
        # With nothing known, a reply is as likely to be at any one point of its length as another.
        return LEAST_LEFT + int(written * RISK / (1 - RISK))

    def _band(self, prompt_tokens: int) -> deque[int]:
        return self._bands[(prompt_tokens // SHORT_PROMPT).bit_length()]
