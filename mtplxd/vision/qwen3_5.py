"""Qwen3.5's vision: an image at its own size, and positions that follow its rows and columns."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from PIL.Image import Image

from mtplxd.checkpoints.config import text_config
from mtplxd.cpu.layers import NativeRope, frequencies
from mtplxd.models.protocols import ForwardBatch, ImageRows
from mtplxd.models.rows import rotated
from mtplxd.vision.processor import ImageProcessor, Layout, Patches
from mtplxd.vision.tower import Places, Tower, grid_angles

_EPS, _BASE = 1e-6, 10_000.0
_LONGEST_RATIO = 200  # of the sides
_USUAL_SECTIONS = (11, 11, 10)


class QwenProcessor(ImageProcessor):
    """Rounds an image to whole tokens, within bounds on its area."""

    token = "<|image_pad|>"
    placeholder = f"<|vision_start|>{token}<|vision_end|>"
    pil_class = "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil"
    config_class = "qwen3_5.configuration_qwen3_5.Qwen3_5VisionConfig"

    @property
    def merge(self) -> int:
        return int(self.config.spatial_merge_size)

    def layout(self, width: int, height: int, most_tokens: int) -> Layout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, bounds = self.config.patch_size * self.merge, self.pil.size
        thinnest = math.ceil(max(width, height) / _LONGEST_RATIO)
        most = min(bounds.longest_edge, most_tokens * side**2)
        sides = max(height, thinnest), max(width, thinnest)
        sides = smart_resize(*sides, side, min(bounds.shortest_edge, most), most)
        # Rounding up, as a thin or a small image needs, can pass the limit.
        rows = min(sides[0] // side, most_tokens)
        columns = min(sides[1] // side, most_tokens // rows)
        text = self.placeholder.replace(self.token, self.token * rows * columns)
        return Layout((columns * side, rows * side), rows * columns, text, columns)

    def patches(self, image: Image) -> list[Patches]:
        output = self._run(image)
        _, rows, columns = output["image_grid_thw"][0]
        return [Patches.of(rows, columns, self.merge, output["pixel_values"], ordered=True)]


class QwenTower(Tower):
    """Learned positions that stretch to the image, rotary ones, and an MLP that merges patches."""

    processor_class = QwenProcessor
    prefixes = ("visual.", "vision_tower.")

    @property
    def shape(self) -> tuple[int, int]:
        return self.config.depth, self.config.num_heads

    def embed(self, values: mx.array, places: Places, grid: Places) -> mx.array:
        side = math.isqrt(self.config.num_position_embeddings)
        at = places * (side - 1) / np.maximum(grid - 1, 1)
        below, positions = at.astype(np.int64), mx.array(0.0)
        for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):  # of the learned grid, around each patch
            share = np.where(corner, at - below, 1 - (at - below)).prod(axis=1, keepdims=True)
            learned = self.look_up("pos_embed", np.minimum(below + corner, side - 1) @ (side, 1))
            positions = positions + mx.array(share.astype(np.float32)) * learned
        return self.linear("patch_embed.proj", values) + positions.astype(self.dtype)

    def project(self, layer: int, x: mx.array, places: Places) -> Sequence[mx.array]:
        x = self.linear(
            f"blocks.{layer}.attn.qkv", self.layer_norm(f"blocks.{layer}.norm1", x, _EPS)
        )
        queries, keys, values = mx.split(self.heads(x, 3 * self.config.num_heads), 3, axis=1)
        angles = grid_angles(places, keys.shape[-1], _BASE).reshape(len(x), -1)
        return rotated(queries, angles), rotated(keys, angles), values

    def finish(self, layer: int, x: mx.array, attended: mx.array) -> mx.array:
        block = f"blocks.{layer}"
        x = x + self.linear(f"{block}.attn.proj", attended)
        y = self.linear(f"{block}.mlp.linear_fc1", self.layer_norm(f"{block}.norm2", x, _EPS))
        return x + self.linear(f"{block}.mlp.linear_fc2", self.operations.gelu(y))

    def merge(self, x: mx.array) -> mx.array:
        x = self.layer_norm("merger.norm", x, _EPS).reshape(len(x) // self.processor.merge**2, -1)
        x = self.linear("merger.linear_fc1", x)
        return self.linear("merger.linear_fc2", x * (1 + mx.erf(x / math.sqrt(2))) / 2)

    def splice(self, batch: ForwardBatch, images: Sequence[ImageRows]) -> ForwardBatch:
        """An image's rows share a position. Some frequencies add their row, some their column."""
        rope = next(layer.self_attn.rope for layer in self.target.layers if "self_attn" in layer)
        turns = np.array(rope.frequencies if isinstance(rope, NativeRope) else frequencies(rope))
        stated = text_config(self.processor.model_config).get("rope_parameters") or {}
        sections = stated.get("mrope_section") or _USUAL_SECTIONS
        angles = np.zeros((len(batch.positions), len(turns)))
        for _, first, _, places in images:
            for axis in (1, 2):
                own = slice(axis, 3 * sections[axis], 3)
                angles[first : first + len(places), own] = places[:, axis - 1, None] * turns[own]
        return super().splice(batch, images)._replace(angles=angles)
