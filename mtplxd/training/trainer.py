"""A head, its loss and its optimizer."""

from typing import Any

import mlx.core as mx
import mlx.optimizers as optimizers
import numpy as np
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from numpy.typing import NDArray

from mtplxd.drafters.mtp.trained import TrainedHead
from mtplxd.models.backend import current_backend
from mtplxd.training.corpus import Corpus
from mtplxd.training.teacher import Teacher
from mtplxd.training.unroll import ahead, softmax, unroll

_MATRIX_RATE = 0.012
_GAIN_RATE = 0.004
_WEIGHT_DECAY = 0.05
# Both distributions are compared at this temperature, which stresses the likeliest tokens.
_TEMPERATURE = 0.7
_STATE_LOSS = 3.0
REPORTED_DEPTHS = 6


def new_head(teacher: Teacher, wide: bool) -> TrainedHead:
    """An untrained head that starts near "the next state is like this one"."""
    size = teacher.hidden_size
    head_dim = min(size // 2, 64)
    heads = size // head_dim
    kv_heads = max(n for n in range(1, max(heads // 3, 1) + 1) if heads % n == 0)
    head = TrainedHead(
        {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "vocab_size": teacher.vocab_size,
            "hidden_size": size,
            "intermediate_size": max(size * (16 if wide else 8) // 3 // 64, 1) * 64,
            "head_dim": head_dim,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "rms_norm_eps": 1e-5,
            "rope_theta": 100_000.0,
        }
    )
    head.fc.weight += mx.array(0.5 * np.eye(size, 2 * size, k=size, dtype=np.float32))
    head.norm.weight *= 0.5 * teacher.state_size
    return head


class Trainer:
    """Teaches a head to predict the teacher's next hidden states and tokens."""

    def __init__(self, teacher: Teacher, head: TrainedHead, vocabulary: NDArray[np.int32]) -> None:
        self.head = head
        self._teacher = teacher
        self._vocabulary = mx.array(vocabulary)
        # bfloat16 would round logits to a quarter.
        output = teacher.output_rows(self._vocabulary) / _TEMPERATURE
        self._output = output.astype(mx.float16 if current_backend().on_gpu else mx.float32)
        self._weights = head.trainable_parameters()  # float32, whatever the head computes in
        self._muon = optimizers.Muon(_MATRIX_RATE, weight_decay=0.0)
        self._adam = optimizers.Adam(_GAIN_RATE, betas=[0.9, 0.99], bias_correction=True)
        self._optimizer = optimizers.MultiOptimizer(
            [self._muon, self._adam], [lambda _, weight: weight.ndim == 2]
        )

    def step(self, rows: Corpus, depth: int, rate: float) -> mx.array:
        """Start one update at a share of the full learning rate. Returns depth 1's hit rate."""
        tokens, counted, states = self._inputs(rows)
        (_, hit_rate), gradients = mx.value_and_grad(self._loss)(
            self._weights, tokens, counted, states, depth
        )
        gradients, norm = optimizers.clip_grad_norm(gradients, 1.0)
        # One overflow must not ruin a long run.
        finite = mx.isfinite(norm)
        gradients = tree_map(lambda gradient: mx.where(finite, gradient, 0.0), gradients)
        self._muon.learning_rate = rate * _MATRIX_RATE
        self._adam.learning_rate = rate * _GAIN_RATE
        shrink = 1 - rate * _MATRIX_RATE * _WEIGHT_DECAY
        weights = tree_map(lambda w: w * shrink if w.ndim == 2 else w, self._weights)
        self.head.update(self._optimizer.apply_gradients(gradients, weights))
        self._weights = self.head.trainable_parameters()
        mx.async_eval(hit_rate, self._weights, self._optimizer.state)
        return mx.array(hit_rate)

    def _loss(
        self, weights: Any, tokens: mx.array, counted: mx.array, states: mx.array, depth: int
    ) -> tuple[mx.array, mx.array]:
        self.head.update(tree_map(lambda weight: weight.astype(states.dtype), weights))
        wanted = softmax(self._logits(states))[0]
        state_size = states.astype(mx.float32).square().mean(axis=-1) + 1e-6
        importance = ahead(counted, 1).astype(mx.float32)
        total = mx.maximum(importance.sum(), 1)
        loss, hit_rates = mx.array(0.0), []
        outputs = unroll(self.head, self._teacher.embed(tokens), states, depth)
        for step, output in enumerate(outputs):
            importance = importance * ahead(counted, step + 2)
            logits = self._logits(mx.stop_gradient(output))
            # The gradient of cross-entropy, written out so that no [B, L, V] array is kept.
            error = softmax(logits)[0] - mx.roll(wanted, -step - 1, axis=1)
            slope = mx.stop_gradient(error @ self._output).astype(mx.float32)
            output = output.astype(mx.float32)
            distance = (output - ahead(states, step + 1)).square().mean(axis=-1)
            distance = distance / mx.roll(state_size, -step - 1, axis=1)
            losses = (output * slope).sum(axis=-1) + _STATE_LOSS * distance
            loss = loss + (losses * importance).sum() / total

            hit = mx.stop_gradient(self._greedy(logits) == ahead(tokens, step + 2))
            hit_rates.append((hit * importance).sum() / total)
            # A draft after a miss is thrown away, so it matters less.
            importance = importance * (0.4 + 0.6 * hit)
        return loss, hit_rates[0]

    def drafts(self, tokens: mx.array, states: mx.array, depth: int) -> list[mx.array]:
        """For each depth, the greedy draft [B, L] from each position, if those before it hit."""
        self.head.update(tree_map(lambda weight: weight.astype(states.dtype), self._weights))
        outputs = unroll(self.head, self._teacher.embed(tokens), states, depth)
        drafts = [self._greedy(self._logits(output)) for output in outputs]
        self.head.update(self._weights)
        return drafts

    def acceptance(self, held_out: Corpus, batch_size: int) -> list[float]:
        """The share of greedy rounds that are accepted through each depth."""
        tried, accepted = np.zeros(REPORTED_DEPTHS), np.zeros(REPORTED_DEPTHS)
        for start in range(0, len(held_out), batch_size):
            tokens, counted, states = self._inputs(held_out[start : start + batch_size])
            choices = self._teacher.logits(states).argmax(axis=-1).astype(mx.int32)
            alive = ahead(counted, 1)
            for step, draft in enumerate(self.drafts(tokens, states, REPORTED_DEPTHS)):
                alive = alive & ahead(counted, step + 2)
                hit = alive & (draft == ahead(choices, step + 1))
                tried[step] += int(alive.sum())
                accepted[step] += int(hit.sum())
                # The next draft can be judged only where the text took the model's choice.
                alive = hit & (draft == ahead(tokens, step + 2))
        return [round(float(share), 4) for share in np.cumprod(accepted / np.maximum(tried, 1))]

    def state(self) -> dict[str, mx.array]:
        return dict(tree_flatten({"weights": self._weights, "optimizer": self._optimizer.state}))

    def restore(self, state: dict[str, mx.array]) -> None:
        tree = tree_unflatten(list(state.items()))
        self.head.update(tree["weights"])
        self._weights = self.head.trainable_parameters()
        self._optimizer.state = tree["optimizer"]

    def _inputs(self, rows: Corpus) -> tuple[mx.array, mx.array, mx.array]:
        tokens = mx.array(rows.tokens)
        states = mx.array(rows.states) if rows.states.size else self._teacher.states(tokens)
        return tokens, mx.array(rows.counted), states.astype(self._teacher.dtype)

    def _logits(self, states: mx.array) -> mx.array:
        return states.astype(self._output.dtype) @ self._output.T

    def _greedy(self, logits: mx.array) -> mx.array:
        return self._vocabulary[mx.stop_gradient(logits.argmax(axis=-1))]
