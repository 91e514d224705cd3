// The operations that hold no weights. Each checks its shapes before a pointer reaches a kernel,
// and raises ValueError for what it does not support.
#pragma once

#include <optional>

#include "graph.h"

namespace mtplx {

using mx::array;
using Optional = std::optional<array>;

array rms_norm(const array& x, const Optional& gain, float eps);
array activate(Activation kind, const array& x);
// The softmax and the log-sum-exp along the last axis.
std::vector<array> softmax(const array& x);
array rope(const array& x, int dims, bool traditional, std::optional<float> base, float scale,
           int offset, const Optional& freqs);
// All are [1, heads, positions, channels]. `additive` is added to the scores.
array attend(const array& queries, const array& keys, const array& values, float scale, bool causal,
             const Optional& additive);
// x is [1, positions, channels], and taps [channels, width, 1].
array depthwise_conv(const array& x, const array& taps);
// The shapes of mlx-lm's gated_delta_ops, for one sequence with one decay for each head.
std::vector<array> gated_delta(const array& queries, const array& keys, const array& values,
                               const array& decay, const array& beta, const array& state);
// Words, scales and biases in MLX's affine format.
std::vector<array> quantize(const array& weight, int group, int bits);
array sample_rows(const array& logits, const array& keys, float temperature, int top_k, float top_p,
                  float min_p);

}  // namespace mtplx
