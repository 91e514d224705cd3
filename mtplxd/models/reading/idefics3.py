"""The language model of Idefics3 and SmolVLM, which mlx-lm lacks: a Llama under other names."""

import re

from mlx_lm.models import mistral3

from mtplxd.models.weights import Weights

MODEL_TYPES = ("idefics3", "smolvlm")
ModelArgs = mistral3.ModelArgs

# As transformers and mlx-vlm store them.
_TEXT = re.compile(r"(?:model\.text_model\.|language_model\.(?:model\.)?|(?=lm_head\.))(.*)")


class Model(mistral3.Model):
    """mlx-lm's wrapper around a Llama, for these checkpoints' tensors."""

    def sanitize(self, weights: Weights) -> Weights:
        names = {name: found[1] for name in weights if (found := _TEXT.fullmatch(name))}
        renamed: Weights = super().sanitize(
            {
                "model." * (not new.startswith("lm_head.")) + new: weights[n]
                for n, new in names.items()
            }
        )
        return renamed
