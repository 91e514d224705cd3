"""Loads an embedder or a reranker."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mtplxd import cpu
from mtplxd.checkpoints import checkpoint, hub
from mtplxd.checkpoints.checkpoint import Checkpoint
from mtplxd.checkpoints.config import read_config
from mtplxd.checkpoints.pooling import ENCODERS, PoolingConfig, read_pooling
from mtplxd.drafters.discovery import read_checkpoint
from mtplxd.errors import ModelError
from mtplxd.loader.cache_key import watch_files
from mtplxd.loader.loading import load_model, read_weights
from mtplxd.models import mlx_lm_loader, weights
from mtplxd.models.backend import current_backend, default_model
from mtplxd.models.footprint import footprint
from mtplxd.models.language_model import build_model
from mtplxd.models.parts import find_parts
from mtplxd.models.protocols import Footprint, LoadedModel, LoadedPooler, Pooler
from mtplxd.pooling.encoder import Encoder, open_encoder
from mtplxd.pooling.poolers import DecoderPooler, EncoderPooler
from mtplxd.pooling.processor import PoolingProcessor
from mtplxd.schema.model import DepthRange, ModelInfo, ModelPath
from mtplxd.settings import Settings


def load_any(settings: Settings) -> LoadedModel | LoadedPooler:
    """Like `load_model`, for a model of any task."""
    name = settings.model or default_model()
    folder = hub.locate(name, with_code=settings.trust_remote_code)
    config = read_pooling(name, folder)
    return _load(name, folder, config, settings) if config else load_model(settings)


def open_model(name: str, folder: Path, config: PoolingConfig) -> tuple[Checkpoint, nn.Module]:
    """A pooling model with its weights still on disk."""
    if (own := read_config(folder))["model_type"] in ENCODERS:
        tensors = checkpoint.read_headers(checkpoint.shard_files(folder))
        stored = Checkpoint(name, folder, own, tensors)
        return stored, open_encoder(stored, scores=config.task == "rerank")
    stored = read_checkpoint(name, folder)
    # An embedder has no output matrix, and mlx-lm's model goes without one if it is tied.
    stored = replace(stored, config={**stored.config, "tie_word_embeddings": True})
    return stored, mlx_lm_loader.open_model(stored, trust_remote_code=False)


def pooling_bits(settings: Settings, model: nn.Module) -> int | None:
    """Never under 8. Even that reorders close documents, and moves a decoder's vectors."""
    if settings.quantize == "auto":
        is_robust = isinstance(model, Encoder) and "head" not in model
        return current_backend().target_bits if is_robust else None
    return None if settings.quantize == "none" else 8


def _load(name: str, folder: Path, config: PoolingConfig, settings: Settings) -> LoadedPooler:
    (backend := current_backend()).prepare()
    stored, model = open_model(name, folder, config)
    is_outdated = watch_files(settings, name)
    tokenizer = mlx_lm_loader.open_tokenizer(stored, trust_remote_code=settings.trust_remote_code)
    quantization, nbytes = read_weights(stored, model, pooling_bits(settings, model))
    pooler: Pooler
    path: ModelPath
    if isinstance(model, Encoder):
        dtype, vocab_size = model.norm.weight.dtype, stored.config["vocab_size"]
        if not backend.on_gpu:
            cpu.accelerate(model)
            weights.cast(model, mx.float32)
        pooler = EncoderPooler(model, config.mode, backend, stored.config)
        path, passes = "packed", Footprint()
    else:
        parts = find_parts(model)
        decoder = build_model(model, parts, backend)
        dtype, vocab_size = parts.dtype, parts.vocab_size
        pooler, path = DecoderPooler(decoder, config.mode, backend), decoder.path
        passes = footprint(model, stored.config, parts, backend, None, path)
    trial: Any = list(pooler.run([np.zeros((2, 2), np.int32)]))[-1]
    if (fast := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise ModelError(f"{name} has no tokenizer.json. Save it again with transformers.")
    info = ModelInfo(
        id=name,
        family=stored.config["model_type"],
        backend=backend.name,
        quantization=quantization or str(dtype).removeprefix("mlx.core."),
        head=None,
        fingerprint=stored.fingerprint,
        depths=DepthRange(),
        context_length=min(config.max_tokens, settings.context_length or config.max_tokens),
        vocab_size=vocab_size,
        weight_bytes=nbytes,
        path=path,
        task=config.task,
    )
    processor = PoolingProcessor(config, fast, vocab_size, trial.shape[1])
    return LoadedPooler(info, backend, pooler, tokenizer, processor, passes, is_outdated)
