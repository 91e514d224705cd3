// Weight matrices, repacked into tiles, and the operations that read them.
#pragma once

#include <optional>

#include "blocks.h"
#include "graph.h"

namespace mtplx {

// One matrix [outputs, inputs], or one for each expert [experts, outputs, inputs].
class Weights : public std::enable_shared_from_this<Weights> {
 public:
  // Takes MLX's affine format when there are scales, and else bfloat16 or float32 weights.
  Weights(mx::array weight, std::optional<mx::array> scales, std::optional<mx::array> biases,
          std::optional<mx::array> bias, int bits);

  mx::array matmul(const mx::array& x) const;
  mx::array expert_matmul(const mx::array& x, const mx::array& choices) const;
  mx::array lookup(const mx::array& rows) const;
  // This matrix is a coarse copy of `rows` of `exact`. See layers.py.
  mx::array shortlist(const mx::array& x, const mx::array& rows, const Weights& exact) const;

  std::vector<Matrix> matrices;
  size_t nbytes;

 private:
  std::shared_ptr<char> memory_;
  std::vector<float> bias_;
};

using NormArguments = std::pair<std::vector<float>, float>;
using BlockArguments =
    std::pair<std::array<std::shared_ptr<Weights>, 4>, std::array<NormArguments, 4>>;

class FusedStack : public std::enable_shared_from_this<FusedStack> {
 public:
  FusedStack(std::vector<BlockArguments> blocks, NormArguments final_norm, int heads, int key_heads,
             float attention_scale, std::vector<float> frequencies);

  // Returns the hidden states, if wanted, and then the cache.
  std::vector<mx::array> run(const mx::array& x, const mx::array& cache, int offset,
                             bool wants_hidden) const;

 private:
  Stack stack_;
  std::vector<std::shared_ptr<Weights>> weights_;
};

// A new cache with room for `capacity` tokens, holding the first `length` of this one.
mx::array resize_cache(const mx::array& cache, int length, int capacity);

}  // namespace mtplx
