// Whole operations on plain memory: the kernels, spread over the pool.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace mtplx {

inline int divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Device {
  const Kernels& kernels;
  Pool& pool;

  // Calls body(row) for each row, in pieces that are worth handing to another thread.
  template <class Body>
  void for_rows(int rows, size_t row_size, const Body& body) const {
    const int batch = std::max<size_t>(1, 4096 / std::max<size_t>(row_size, 1));
    pool.run(divide_up(rows, batch), [&](int piece) {
      for (int row = piece * batch; row < std::min(rows, (piece + 1) * batch); row++) body(row);
    });
  }
};

// This thread's scratch memory, valid until its next call for the same type.
template <class T>
T* scratch(size_t size) {
  static thread_local std::vector<T> memory;
  if (memory.size() < size) memory.resize(size);
  return memory.data();
}

// Rows that are already prepared, `inputs` words apart. The matrices' products lie side by side.
void multiply_prepared(const Device&, std::span<const Matrix>, const uint32_t* x, int rows,
                       float* out, bool accumulate);
void matmul(const Device&, const Matrix&, const float* x, int rows, float* out);
// Multiplies each row by the expert that `choices` names for it.
void expert_matmul(const Device&, const std::vector<Matrix>& experts, const float* x,
                   const uint32_t* choices, int rows, float* out);
void read_row(const Matrix&, int row, float* out);
void shortlist(const Device&, const Matrix& rough, const Matrix& exact, const uint32_t* places,
               const float* x, int rows, float* out);

// A rotary embedding. With no frequencies, it leaves a head as it is.
struct Rope {
  std::vector<float> frequencies;  // one for each pair of channels that rotates
  bool interleaved;
  float scale;  // of the channels that rotate

  bool operator==(const Rope&) const = default;
};

// A rotary embedding's cosines and sines, for the rows of a pass.
class Rotation {
 public:
  explicit Rotation(const Rope& rope) : rope_(rope) {}
  // `angles` has one more for each frequency, and may be null.
  void add_position(int position, const float* angles = nullptr);
  void apply(int row, float* channels) const;

 private:
  const Rope& rope_;
  std::vector<float> cosines_, sines_;
};

// Queries that meet the same keys together. They are numbered by row, then by head.
struct QueryGroup {
  int sequence, key_head, first, count;
};
void add_query_groups(const Device&, std::vector<QueryGroup>&, int sequence, int key_heads,
                      int queries_per_key_head);

Pick sample(const Device&, const float* logits, int size, const Sampling&);

}  // namespace mtplx
