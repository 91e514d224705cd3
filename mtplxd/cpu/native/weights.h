// Weight matrices, repacked into tiles, and the operations that read them.
#pragma once

#include <optional>

#include "graph.h"

namespace mtplx {

// A file's place in memory. It keeps its addresses while it is empty, so pointers into it last.
class Mapping : public std::enable_shared_from_this<Mapping> {
 public:
  explicit Mapping(size_t nbytes);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  // With the system's cache of the file, or with `copy` with pages of this process's own.
  void fill(int descriptor, bool copy);
  void release();

  static inline std::atomic<size_t> total_bytes;  // of all that are filled
  const size_t nbytes;
  char* memory;

 private:
  char* range_;
  size_t filled_ = 0;
};

// One matrix [outputs, inputs], or one for each expert [experts, outputs, inputs].
class Weights : public std::enable_shared_from_this<Weights> {
 public:
  // Takes MLX's affine format when there are scales, and else bfloat16 or float32 weights.
  // With a `file` that has their tiles from byte `start` on, only the arrays' shapes are read.
  Weights(mx::array weight, std::optional<mx::array> scales, std::optional<mx::array> biases,
          std::optional<mx::array> bias, int bits, std::shared_ptr<Mapping> file, size_t start);

  // The words, scales and biases of a quantized matrix, in MLX's format again.
  std::vector<mx::array> untiled() const;
  mx::array matmul(const mx::array& x) const;
  mx::array expert_matmul(const mx::array& x, const mx::array& choices) const;
  mx::array lookup(const mx::array& rows) const;
  // This matrix is a coarse copy of `rows` of `exact`. See layers.py.
  mx::array shortlist(const mx::array& x, const mx::array& rows, const Weights& exact) const;

  std::vector<Matrix> matrices;
  std::vector<int> shape;
  size_t nbytes;

 private:
  template <class Copy>
  void for_parts(Pool&, char* words, char* scales, char* biases, const Copy&) const;

  std::shared_ptr<char> memory_;
  std::vector<float> bias_;
};

}  // namespace mtplx
