// Whole operations on plain memory: the kernels, spread over the pool.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace mtplx {

inline int divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Machine {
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

// Rows that are already prepared, `matrix.inputs` words apart.
void multiply_prepared(const Machine&, const Matrix&, const uint32_t* x, int rows, float* out,
                       bool accumulate);
void matmul(const Machine&, const Matrix&, const float* x, int rows, float* out);
// Multiplies each row by the expert that `choices` names for it.
void expert_matmul(const Machine&, const std::vector<Matrix>& experts, const float* x,
                   const uint32_t* choices, int rows, float* out);
void read_row(const Matrix&, int row, float* out);
void shortlist(const Machine&, const Matrix& rough, const Matrix& exact, const uint32_t* rows,
               const float* x, float* out);

// The cosines and sines of rotary embedding, for a run of positions.
class Rotation {
 public:
  Rotation(const float* frequencies, int pairs, float scale, int first_position, int positions);
  void apply(int position, bool interleaved, float* row) const;

 private:
  int pairs_;
  std::vector<float> cosines_, sines_;
};

// Runs every query head and row. place(job, slot, head, row) says where a query's data lies.
template <class Place>
void attention(const Machine& machine, const Attention& shared, int key_heads, int heads_per_key,
               int rows, int most_keys, const Place& place) {
  const int queries = rows * heads_per_key;
  int groups = divide_up(queries, machine.kernels.max_queries);
  if (key_heads * groups < machine.pool.size()) {
    groups = std::min(queries, divide_up(machine.pool.size(), key_heads));
  }
  machine.pool.run(key_heads * groups, [&](int piece) {
    const int64_t group = piece % groups;
    const int first = queries * group / groups, end = queries * (group + 1) / groups;
    Attention job = shared;
    job.count = end - first;
    job.scores = scratch<float>(size_t(job.count) * (most_keys + TILE));
    for (int query = first; query < end; query++) {
      place(job, query - first, piece / groups * heads_per_key + query % heads_per_key,
            query / heads_per_key);
    }
    machine.kernels.attend(job);
  });
}

int sample(const Machine&, const float* logits, int size, uint32_t key, const Sampling&);

}  // namespace mtplx
