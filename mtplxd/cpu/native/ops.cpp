#include "ops.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <queue>

namespace mtplx {
namespace {

// Rows that meet the same weights, few enough to stay in the second-level cache.
struct Band {
  const Matrix* matrix;
  int first, rows;
};

void add_bands(std::vector<Band>& bands, const Matrix& matrix, int first, int rows) {
  constexpr int MOST = 48;  // a multiple of each variant's rows per pass
  for (int done = 0; done < rows; done += MOST) {
    bands.push_back({&matrix, first + done, std::min(MOST, rows - done)});
  }
}

void multiply_bands(const Machine& machine, const std::vector<Band>& bands, const uint32_t* x,
                    float* out, bool accumulate) {
  if (bands.empty()) return;
  const int tiles = divide_up(bands[0].matrix->outputs, TILE);
  machine.pool.run(bands.size() * tiles, [&](int piece) {
    const auto& [matrix, first, rows] = bands[piece / tiles];
    machine.kernels.multiply(*matrix, piece % tiles, x + size_t(first) * matrix->inputs, rows,
                             out + size_t(first) * matrix->outputs, accumulate);
  });
}

}  // namespace

void multiply_prepared(const Machine& machine, const Matrix& matrix, const uint32_t* x, int rows,
                       float* out, bool accumulate) {
  std::vector<Band> bands;
  add_bands(bands, matrix, 0, rows);
  multiply_bands(machine, bands, x, out, accumulate);
}

void matmul(const Machine& machine, const Matrix& matrix, const float* x, int rows, float* out) {
  const size_t width = matrix.inputs;
  uint32_t* prepared = scratch<uint32_t>(rows * width);
  machine.for_rows(rows, width, [&](int row) {
    machine.kernels.prepare(matrix, x + row * width, prepared + row * width);
  });
  multiply_prepared(machine, matrix, prepared, rows, out, false);
}

void expert_matmul(const Machine& machine, const std::vector<Matrix>& experts, const float* x,
                   const uint32_t* choices, int rows, float* out) {
  const size_t inputs = experts[0].inputs, outputs = experts[0].outputs;
  auto expert_of = [&](int row) { return std::min<size_t>(choices[row], experts.size() - 1); };
  std::vector<int> order(rows);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, expert_of);

  uint32_t* prepared = scratch<uint32_t>(rows * inputs);
  machine.for_rows(rows, inputs, [&](int row) {
    machine.kernels.prepare(experts[0], x + order[row] * inputs, prepared + row * inputs);
  });
  std::vector<Band> bands;
  for (int first = 0, end = 0; first < rows; first = end) {
    while (end < rows && expert_of(order[end]) == expert_of(order[first])) end++;
    add_bands(bands, experts[expert_of(order[first])], first, end - first);
  }
  float* sorted = scratch<float>(rows * outputs);
  multiply_bands(machine, bands, prepared, sorted, false);
  for (int row = 0; row < rows; row++) {
    std::copy_n(sorted + row * outputs, outputs, out + order[row] * outputs);
  }
}

void read_row(const Matrix& matrix, int row, float* out) {
  const uint32_t* word = matrix.words + row / TILE * matrix.tile_words + row % TILE;
  auto as_float = [](uint32_t bits) { return std::bit_cast<float>(bits); };
  const int bits = matrix.bits, per_word = 32 / bits;
  if (bits > 8) {
    for (int i = 0; i < matrix.inputs; i++) {
      uint32_t stored = word[i / per_word * TILE];
      out[i] = as_float(bits == 32 ? stored : stored >> (i % 2 * 16) << 16);
    }
    return;
  }
  const int lines = matrix.group / per_word;
  for (int done = 0; done < matrix.inputs; done += matrix.group) {
    const uint32_t* scales = word + lines * TILE;
    const float scale = as_float(matrix.wide_scales ? scales[0] : scales[0] << 16);
    const float bias = as_float(matrix.wide_scales ? scales[TILE] : scales[0] >> 16 << 16);
    for (; word < scales; word += TILE) {
      for (int shift = 0; shift < 32; shift += bits) {
        *out++ = (*word >> shift & ((1 << bits) - 1)) * scale + bias;
      }
    }
    word += matrix.wide_scales ? 2 * TILE : TILE;
  }
}

void shortlist(const Machine& machine, const Matrix& rough, const Matrix& exact,
               const uint32_t* rows, const float* x, float* out) {
  float* logits = scratch<float>(rough.outputs);
  matmul(machine, rough, x, 1, logits);
  std::fill_n(out, exact.outputs, -INFINITY);
  std::array<std::pair<float, int>, 4> best;  // in rising order
  best.fill({-INFINITY, -1});
  for (int i = 0; i < rough.outputs; i++) {
    if (rows[i] >= uint32_t(exact.outputs)) continue;
    out[rows[i]] = logits[i];
    if (!(logits[i] > best[0].first)) continue;
    best[0] = {logits[i], rows[i]};
    std::ranges::sort(best);
  }
  machine.pool.run(best.size(), [&](int place) {
    const int row = best[place].second;
    if (row < 0) return;
    float* weights = scratch<float>(exact.inputs);
    read_row(exact, row, weights);
    out[row] = std::inner_product(x, x + exact.inputs, weights, exact.bias ? exact.bias[row] : 0);
  });
}

Rotation::Rotation(const float* frequencies, int pairs, float scale, int first_position,
                   int positions)
    : pairs_(pairs) {
  for (int position = first_position; position < first_position + positions; position++) {
    for (int i = 0; i < pairs; i++) {
      const float angle = position * scale * frequencies[i];
      cosines_.push_back(std::cos(angle));
      sines_.push_back(std::sin(angle));
    }
  }
}

void Rotation::apply(int position, bool interleaved, float* row) const {
  const float *cosines = &cosines_[size_t(position) * pairs_],
              *sines = &sines_[size_t(position) * pairs_];
  auto turn = [&](int i, float& a, float& b) {
    const float x = a, y = b;
    a = x * cosines[i] - y * sines[i];
    b = x * sines[i] + y * cosines[i];
  };
  if (interleaved) {
    for (int i = 0; i < pairs_; i++) turn(i, row[2 * i], row[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs_; i++) turn(i, row[i], row[i + pairs_]);
  }
}

int sample(const Machine& machine, const float* logits, int size, uint32_t key,
           const Sampling& sampling) {
  float floor = -INFINITY;
  if (sampling.temperature > 0 && sampling.top_k > 0 && sampling.top_k < size) {
    std::priority_queue<float, std::vector<float>, std::greater<>> kept(logits,
                                                                        logits + sampling.top_k);
    floor = kept.top();
    for (int i = sampling.top_k; i < size; i++) {
      if (!(logits[i] > floor)) continue;
      kept.pop();
      kept.push(logits[i]);
      floor = kept.top();
    }
  }
  return machine.kernels.sample(logits, size, key, sampling, floor);
}

}  // namespace mtplx
