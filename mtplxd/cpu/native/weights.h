// Weight matrices, repacked into tiles, and the operations that read them.
#pragma once

#include <optional>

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
  std::vector<int> shape;

 private:
  std::shared_ptr<char> memory_;
  std::vector<float> bias_;
};

}  // namespace mtplx
