"""Fill-in-the-middle prompts, which ask a model for the text between a prefix and a suffix."""

from mtplxd.checkpoints.vocabulary import Vocabulary
from mtplxd.errors import RequestError

_BAR = "\uff5c"
# Each family's tokens for the prefix, the suffix and the middle.
_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    tuple(f"<{_BAR}fim▁{name}{_BAR}>" for name in ("begin", "hole", "end")),  # DeepSeek
)
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


def infill_prompt(vocabulary: Vocabulary, prefix: str, suffix: str) -> tuple[str, set[int]]:
    """The prompt, and the tokens with which such a model ends the middle."""
    added = vocabulary.added
    for names in _TOKENS:
        if all(name in added for name in names):
            ends = {added[name] for name in (*names, *_ENDS, "<|endoftext|>") if name in added}
            return f"{names[0]}{prefix}{names[1]}{suffix}{names[2]}", ends
    if "[PREFIX]" in added and "[SUFFIX]" in added:  # Codestral reads the suffix first.
        return f"[SUFFIX]{suffix}[PREFIX]{prefix}", set()
    raise RequestError.at(
        "suffix",
        "this model has no fill-in-the-middle tokens. Leave it out, or load a code model.",
        "unsupported_parameter",
    )
