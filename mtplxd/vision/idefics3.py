"""Idefics3's and SmolVLM's vision: square tiles and an overview, each through SigLIP alone."""

import math
from collections.abc import Sequence

import mlx.core as mx
from PIL.Image import Image

from mtplxd.vision.processor import ImageProcessor, Layout, Patches
from mtplxd.vision.tower import Places, Tower

_AROUND = "<fake_token_around_image>"


class IdeficsProcessor(ImageProcessor):
    """Scales an image's long side, up or down, and stretches both to whole tiles."""

    token = placeholder = "<image>"
    pil_class = "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil"
    config_class = "idefics3.configuration_idefics3.Idefics3VisionConfig"

    @property
    def merge(self) -> int:
        return int(self.model_config.get("scale_factor", 2))

    def layout(self, width: int, height: int, most_tokens: int) -> Layout:
        """One tile is the least, whatever `most_tokens` says."""
        tile, longest = self.pil.max_image_size["longest_edge"], self.pil.size["longest_edge"]
        each, ratio = (tile // self.config.patch_size // self.merge) ** 2, width / height
        for long in [*range(longest, tile, -tile), min(longest, tile)]:
            short = int(long / ratio if width >= height else long * ratio)
            short = min(max(short + short % 2, 1), long)
            size = (long, short) if width >= height else (short, long)
            columns, rows = self._tiles(size) if self.pil.do_image_splitting else (1, 1)
            count = rows * columns + (rows * columns > 1)
            if count * each <= most_tokens:
                break
        text = ""
        for row in range(1, rows + 1) if count > 1 else ():
            marks = (f"{_AROUND}<row_{row}_col_{column + 1}>" for column in range(columns))
            text += "".join(mark + self.token * each for mark in marks) + "\n"
        text += "\n" * (count > 1) + f"{_AROUND}<global-img>{self.token * each}{_AROUND}"
        return Layout(size, count * each, text)

    def patches(self, image: Image) -> list[Patches]:
        size = self.config.patch_size
        tiles = self._run(image)["pixel_values"][0]  # [tiles, 3, y, x]
        side = tiles.shape[-1] // size
        tiles = tiles.reshape(-1, 3, side, size, side, size).transpose(0, 2, 4, 1, 3, 5)
        return [Patches.of(side, side, self.merge, each.reshape(side**2, -1)) for each in tiles]

    def _tiles(self, size: tuple[int, int]) -> tuple[int, int]:
        """The columns and rows that transformers will cut."""
        tile, ratio = self.pil.max_image_size["longest_edge"], size[0] / size[1]
        long = math.ceil(max(size) / tile)
        short = math.ceil(int(long * tile / ratio if ratio >= 1 else long * tile * ratio) / tile)
        return (long, short) if ratio >= 1 else (short, long)


class IdeficsTower(Tower):
    """SigLIP, and one matrix from each square of its patches to a row."""

    processor_class = IdeficsProcessor
    prefixes = ("vision_model.", "connector.")

    def embed(self, values: mx.array, places: Places, grid: Places) -> mx.array:
        positions = self.look_up("embeddings.position_embedding", places @ (grid[1], 1))
        return self.linear("embeddings.patch_embedding", values) + positions

    def project(self, layer: int, x: mx.array, places: Places) -> Sequence[mx.array]:
        block, count = f"encoder.layers.{layer}", self.config.num_attention_heads
        x = self._norm(f"{block}.layer_norm1", x)
        return [self.heads(self.linear(f"{block}.self_attn.{n}_proj", x), count) for n in "qkv"]

    def finish(self, layer: int, x: mx.array, attended: mx.array) -> mx.array:
        block = f"encoder.layers.{layer}"
        x = x + self.linear(f"{block}.self_attn.out_proj", attended)
        y = self.linear(f"{block}.mlp.fc1", self._norm(f"{block}.layer_norm2", x))
        return x + self.linear(f"{block}.mlp.fc2", self.operations.gelu(y))

    def merge(self, x: mx.array) -> mx.array:
        x = self._norm("post_layernorm", x).reshape(len(x) // self.processor.merge**2, -1)
        return self.linear("modality_projection.proj", x)

    def _norm(self, name: str, x: mx.array) -> mx.array:
        return self.layer_norm(name, x, self.config.layer_norm_eps)
