// The operations that hold no weights. Each checks its shapes before a pointer reaches a kernel,
// and raises ValueError for what it does not support.
#pragma once

#include <optional>

#include "graph.h"

namespace mtplx {

using mx::array;
using Optional = std::optional<array>;

array rms_norm(const array& x, const Optional& gain, float eps);
array layer_norm(const array& x, const array& gain, const array& bias, float eps);
array activate(Activation kind, const array& x);
// The softmax and the log-sum-exp along the last axis.
std::vector<array> softmax(const array& x);
// x is [batch, ..., positions, channels], and `offsets` the first position of each of the batch.
array rope(const array& x, const std::vector<float>& frequencies, bool interleaved,
           const array& offsets);
// All are [1, heads, positions, channels]. The queries are those of the last keys, and each sees
// its own key and those before it, `window` at most. Keys and values of int8 come with `scales`.
// `sinks` has a score for each head, which takes weight from the keys. Unless `causal`, a query
// sees all later keys too.
array attend(const array& queries, const array& keys, const array& values, float scale,
             std::optional<int> window, const Optional& sinks, const std::vector<array>& scales,
             bool causal);
// Queries [1, heads, rows, channels] that see all `length` keys of pages [heads, pages, 2, PAGE *
// channels]. Attention has their layout, in which many queries are several times faster.
array attend_pages(const array& queries, const array& pages, int length, float scale);
// All are [rows, heads, channels], with texts of these lengths end to end. A row sees its own text.
array attend_within(const array& queries, const array& keys, const array& values,
                    const std::vector<int>& lengths);
// Rows of whole tiles as int8, and their scales. See Precision.
std::vector<array> to_int8(const array& x);
// x is [1, positions, channels], and taps [channels, width, 1].
array depthwise_conv(const array& x, const array& taps);
// The shapes of mlx-lm's gated_delta_ops, for one sequence with one decay for each head.
std::vector<array> gated_delta(const array& queries, const array& keys, const array& values,
                               const array& decay, const array& beta, const array& state);
// Words, scales and biases in MLX's affine format. `fit` searches for the best 4-bit levels.
std::vector<array> quantize(const array& weight, int group, int bits, bool fit);
// The fields of Sampling.
using SamplingArguments = std::tuple<uint32_t, float, int, float, float>;
// Each row's token and margin.
std::vector<array> sample_rows(const array& logits, const std::vector<SamplingArguments>& rows);

}  // namespace mtplx
