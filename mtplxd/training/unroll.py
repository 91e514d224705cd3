"""Draft several tokens from every position of a batch at once, exactly as decoding would."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mtplxd.models.backend import current_backend

# MLX's own softmax and sigmoid take a third of a training step on a CPU, so these use the back
# end's operations, and need their gradients written out. `softmax` also gives the log-sum-exp.
softmax: Any = mx.custom_function(lambda scores: current_backend().operations.softmax(scores))
sigmoid: Any = mx.custom_function(lambda x: current_backend().operations.sigmoid(x))


def _softmax_gradient(scores: mx.array, slopes: Any, outputs: Any) -> Any:
    (slope, total_slope), shares = slopes, outputs[0]
    return shares * (slope + (total_slope - (slope * shares).sum(-1, keepdims=True)))


softmax.vjp(_softmax_gradient)
sigmoid.vjp(lambda x, slope, output: slope * output * (1 - output))


def ahead(rows: mx.array, by: int) -> mx.array:
    """Column i of the result is column i + by of `rows`, and zero past the end."""
    return mx.concatenate([rows[:, by:], mx.zeros_like(rows[:, :by])], axis=1)


def unroll(head: Any, embeddings: mx.array, states: mx.array, depth: int) -> Iterator[mx.array]:
    """Yield the head's output [B, L, H] for each draft of a round that starts at each position.

    Draft k from position i is fed token i+1+k and guesses token i+2+k. It attends to the rows fed
    by the target up to i, and to the drafts of its own round.
    """
    block = head.layers[0]
    attention, mlp = block.self_attn, block.mlp
    batch, length, _ = states.shape
    groups, width = attention.n_kv_heads, attention.head_dim
    positions = mx.arange(length)
    causal = mx.where(positions[:, None] >= positions, 0.0, -1e9).astype(states.dtype)
    keys, values = [], []

    def heads(x: mx.array) -> mx.array:
        return x.reshape(batch, length, -1, width).transpose(0, 2, 1, 3)

    for step in range(depth):
        x = head.join(ahead(embeddings, step + 1), states)
        normed = block.input_layernorm(x)
        queries = attention.rope(heads(attention.q_proj(normed)), offset=step) * attention.scale
        keys.append(attention.rope(heads(attention.k_proj(normed)), offset=step))
        values.append(heads(attention.v_proj(normed)))
        attended = _attend(queries.reshape(batch, groups, -1, length, width), keys, values, causal)
        attended = attended.reshape(batch, -1, length, width).transpose(0, 2, 1, 3)
        x = x + attention.o_proj(attended.reshape(batch, length, -1))
        normed = block.post_attention_layernorm(x)
        gate = mlp.gate_proj(normed)
        states = head.norm(x + mlp.down_proj(gate * sigmoid(gate) * mlp.up_proj(normed)))
        yield states


def _attend(
    queries: mx.array, keys: list[mx.array], values: list[mx.array], causal: mx.array
) -> mx.array:
    """Causal attention to the first keys, joined with each position's own entry in the later ones.

    Queries are [B, groups, heads in a group, L, D]; keys and values are [B, groups, L, D].
    """
    batch, groups, _, length, _ = queries.shape
    scores = queries.flatten(2, 3) @ keys[0].swapaxes(-1, -2)
    scores = scores.reshape(batch, groups, -1, length, length) + causal
    weights, total = softmax(scores)
    context: mx.array = (weights.flatten(2, 3) @ values[0]).reshape(queries.shape)
    if len(keys) == 1:
        return context
    # The whole context competes with the round's own rows as one entry.
    entries = [total]
    entries += [(queries * key[:, :, None]).sum(axis=-1, keepdims=True) for key in keys[1:]]
    shares = mx.softmax(mx.concatenate(entries, axis=-1), axis=-1, precise=True)
    first, *later = mx.split(shares, len(keys), axis=-1)
    attended = first * context
    for share, value in zip(later, values[1:], strict=True):
        attended = attended + share * value[:, :, None]
    return attended
