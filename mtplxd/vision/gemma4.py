"""Gemma 4's vision: an image scaled to a budget of tokens, which in some sizes see each other."""

import math
from collections.abc import Sequence

import mlx.core as mx
from PIL.Image import Image

from mtplxd.checkpoints.config import text_config
from mtplxd.models.protocols import ForwardBatch, ImageRows
from mtplxd.models.rows import rotated
from mtplxd.vision.processor import ImageProcessor, Layout, Patches
from mtplxd.vision.tower import Places, Tower, grid_angles

_USUAL_BASE = 100.0


class GemmaProcessor(ImageProcessor):
    """Scales an image, up or down, to the area of its budget."""

    token = placeholder = "<|image|>"
    pil_class = "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil"
    config_class = "gemma4.configuration_gemma4.Gemma4VisionConfig"

    @property
    def is_splittable(self) -> bool:
        return text_config(self.model_config).get("use_bidirectional_attention") != "vision"

    @property
    def merge(self) -> int:
        return int(self.config.pooling_kernel_size)

    def layout(self, width: int, height: int, most_tokens: int) -> Layout:
        budget = min(self.pil.max_soft_tokens, most_tokens)
        side = self.config.patch_size * self.merge
        scale = math.sqrt(budget * side**2 / (width * height))
        rows, columns = (min(max(int(scale * n / side), 1), budget) for n in (height, width))
        text = f"<|image>{self.token * rows * columns}<image|>"
        return Layout((columns * side, rows * side), rows * columns, text)

    def patches(self, image: Image) -> list[Patches]:
        columns, rows = (side // self.config.patch_size for side in image.size)
        return [Patches.of(rows, columns, self.merge, self._run(image)["pixel_values"][0])]


class GemmaTower(Tower):
    """Gemma's own blocks over the patches, whose averages become the rows."""

    processor_class = GemmaProcessor
    prefixes = ("vision_tower.", "embed_vision.")

    def scale(self, head_size: int) -> float:
        return 1.0

    def embed(self, values: mx.array, places: Places, grid: Places) -> mx.array:
        table = self.array("patch_embedder.position_embedding_table")
        rows, columns = (mx.array(each.tolist()) for each in places.T)
        x = self.linear("patch_embedder.input_proj", 2 * values - 1)
        return x + (table[0, columns] + table[1, rows])

    def project(self, layer: int, x: mx.array, places: Places) -> Sequence[mx.array]:
        block, count = f"encoder.layers.{layer}", self.config.num_attention_heads
        x, size = self._norm(x, f"{block}.input_layernorm"), self.config.head_dim
        base = (self.config.rope_parameters or {}).get("rope_theta", _USUAL_BASE)
        by_row, by_column = grid_angles(places, size, base).swapaxes(0, 1)
        projected = []
        for name in "qkv":
            y = self._clipped(f"{block}.self_attn.{name}_proj", x)
            y = self.heads(y, y.shape[-1] // size)
            y = self._norm(y, None if name == "v" else f"{block}.self_attn.{name}_norm")
            if name != "v":
                first, second = mx.split(y, 2, axis=-1)
                y = mx.concatenate([rotated(first, by_column), rotated(second, by_row)], axis=-1)
            projected.append(y if y.shape[1] == count else mx.repeat(y, count // y.shape[1], 1))
        return projected

    def finish(self, layer: int, x: mx.array, attended: mx.array) -> mx.array:
        block = f"encoder.layers.{layer}"
        y = self._clipped(f"{block}.self_attn.o_proj", attended)
        x = x + self._norm(y, f"{block}.post_attention_layernorm")
        y = self._norm(x, f"{block}.pre_feedforward_layernorm")
        gate, up = (self._clipped(f"{block}.mlp.{name}_proj", y) for name in ("gate", "up"))
        y = self._clipped(f"{block}.mlp.down_proj", self.operations.gelu(gate) * up)
        return x + self._norm(y, f"{block}.post_feedforward_layernorm")

    def merge(self, x: mx.array) -> mx.array:
        size = x.shape[-1]
        x = x.astype(mx.float32).reshape(-1, self.processor.merge**2, size)  # Float16 overflows.
        x = x.mean(axis=1) * math.sqrt(size)
        if self.config.standardize:
            x = (x - self.array("std_bias")) * self.array("std_scale")
        x = self.linear("embedding_projection", self._norm(x, None).astype(self.dtype))
        # mlx-lm scales all embeddings, and an image's rows must come out as they are.
        return x.astype(mx.float32) / math.sqrt(self.width)

    def splice(self, batch: ForwardBatch, images: Sequence[ImageRows]) -> ForwardBatch:
        """Per-layer inputs read padding in an image's place."""
        assert batch.tokens is not None
        tokens = mx.array(batch.tokens)
        for _, first, rows, _ in images:
            padding = text_config(self.processor.model_config).get("pad_token_id") or 0
            tokens[first : first + len(rows)] = padding
        unmasked = () if self.processor.is_splittable else {image.span for image in images}
        return super().splice(batch._replace(tokens=tokens, unmasked=unmasked), images)

    def _norm(self, x: mx.array, name: str | None) -> mx.array:
        gain = self.array(f"{name}.weight") if name else None
        return self.operations.rms_norm(x, gain, self.config.rms_norm_eps)

    def _clipped(self, name: str, x: mx.array) -> mx.array:
        def clip(x: mx.array, side: str) -> mx.array:
            if not self.config.use_clipped_linears:
                return x
            return mx.clip(x, self.array(f"{name}.{side}_min"), self.array(f"{name}.{side}_max"))

        return clip(self.linear(f"{name}.linear", clip(x, "input")), "output")
