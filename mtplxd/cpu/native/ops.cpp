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
constexpr int BAND_ROWS = 48;  // a multiple of each variant's rows per pass
constexpr int BAND_INPUTS = 8192;  // Shorter rows leave room for more.
struct Band {
  const Matrix* matrix;
  int first, rows;
};

void add_bands(std::vector<Band>& bands, const Matrix& matrix, int first, int rows) {
  for (int done = 0; done < rows; done += BAND_ROWS) {
    bands.push_back({&matrix, first + done, std::min(BAND_ROWS, rows - done)});
  }
}

void multiply_bands(const Device& device, const std::vector<Band>& bands, const uint32_t* x,
                    float* out) {
  if (bands.empty()) return;
  const int pairs = divide_up(bands[0].matrix->outputs, PAIR);
  device.pool.run(bands.size() * pairs, [&](int piece) {
    const auto& [matrix, first, rows] = bands[piece / pairs];
    device.kernels.multiply(*matrix, piece % pairs, x + size_t(first) * matrix->inputs, rows,
                            out + size_t(first) * matrix->outputs, false);
  });
}

}  // namespace

void multiply_prepared(const Device& device, std::span<const Matrix> matrices, const uint32_t* x,
                       int rows, float* out, bool accumulate) {
  int pairs = 0;
  for (const Matrix& matrix : matrices) pairs += divide_up(matrix.outputs, PAIR);
  const int band = BAND_ROWS * std::max(1, BAND_INPUTS / matrices[0].inputs);
  device.pool.run(divide_up(rows, band) * pairs, [&](int piece) {
    const Matrix* matrix = matrices.data();
    const size_t first = piece / pairs * band;
    float* to = out + first * matrix->stride;
    int pair = piece % pairs;
    for (; pair * PAIR >= matrix->outputs; matrix++) {
      pair -= divide_up(matrix->outputs, PAIR), to += matrix->outputs;
    }
    device.kernels.multiply(*matrix, pair, x + first * matrix->inputs,
                            std::min<int>(band, rows - first), to, accumulate);
  });
}

void matmul(const Device& device, const Matrix& matrix, const float* x, int rows, float* out) {
  const size_t width = matrix.inputs;
  uint32_t* prepared = scratch<uint32_t>(rows * width);
  device.for_rows(rows, width, [&](int row) {
    device.kernels.prepare(matrix, x + row * width, prepared + row * width);
  });
  multiply_prepared(device, {&matrix, 1}, prepared, rows, out, false);
}

void expert_matmul(const Device& device, const std::vector<Matrix>& experts, const float* x,
                   const uint32_t* choices, int rows, float* out) {
  const size_t inputs = experts[0].inputs, outputs = experts[0].outputs;
  auto expert_of = [&](int row) { return std::min<size_t>(choices[row], experts.size() - 1); };
  std::vector<int> order(rows);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, expert_of);

  uint32_t* prepared = scratch<uint32_t>(rows * inputs);
  device.for_rows(rows, inputs, [&](int row) {
    device.kernels.prepare(experts[0], x + order[row] * inputs, prepared + row * inputs);
  });
  std::vector<Band> bands;
  for (int first = 0, end = 0; first < rows; first = end) {
    while (end < rows && expert_of(order[end]) == expert_of(order[first])) end++;
    add_bands(bands, experts[expert_of(order[first])], first, end - first);
  }
  float* sorted = scratch<float>(rows * outputs);
  multiply_bands(device, bands, prepared, sorted);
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

void shortlist(const Device& device, const Matrix& rough, const Matrix& exact,
               const uint32_t* places, const float* x, int rows, float* out) {
  std::vector<float> logits(size_t(rows) * rough.outputs);
  matmul(device, rough, x, rows, logits.data());
  device.pool.run(rows, [&](size_t row) {
    const float *found = &logits[row * rough.outputs], *input = x + row * exact.inputs;
    float* to = out + row * exact.outputs;
    std::fill_n(to, exact.outputs, -INFINITY);
    std::array<std::pair<float, int>, 4> best;  // in rising order
    best.fill({-INFINITY, -1});
    for (int i = 0; i < rough.outputs; i++) {
      if (places[i] >= uint32_t(exact.outputs)) continue;
      to[places[i]] = found[i];
      if (!(found[i] > best[0].first)) continue;
      best[0] = {found[i], places[i]};
      std::ranges::sort(best);
    }
    float* weights = scratch<float>(exact.inputs);
    for (auto [logit, place] : best) {
      if (place < 0) continue;
      read_row(exact, place, weights);
      const float bias = exact.bias ? exact.bias[place] : 0;
      to[place] = std::inner_product(input, input + exact.inputs, weights, bias);
    }
  });
}

void Rotation::add_position(int position, const float* angles) {
  for (float frequency : rope_.frequencies) {
    const float angle = position * frequency + (angles ? *angles++ : 0);
    cosines_.push_back(rope_.scale * std::cos(angle));
    sines_.push_back(rope_.scale * std::sin(angle));
  }
}

void Rotation::apply(int row, float* __restrict channels) const {
  const size_t pairs = rope_.frequencies.size();
  const float *cosines = cosines_.data() + row * pairs, *sines = sines_.data() + row * pairs;
  auto turn = [&](int i, float& a, float& b) {
    const float x = a, y = b;
    a = x * cosines[i] - y * sines[i];
    b = x * sines[i] + y * cosines[i];
  };
  if (rope_.interleaved) {
    for (size_t i = 0; i < pairs; i++) turn(i, channels[2 * i], channels[2 * i + 1]);
  } else {
    for (size_t i = 0; i < pairs; i++) turn(i, channels[i], channels[i + pairs]);
  }
}

void add_query_groups(const Device& device, std::vector<QueryGroup>& groups, int sequence,
                      int key_heads, int queries) {
  int64_t count = divide_up(queries, device.kernels.max_queries);
  if (key_heads * count < device.pool.size()) {
    count = std::min(queries, divide_up(device.pool.size(), key_heads));
  }
  for (int key_head = 0; key_head < key_heads; key_head++) {
    for (int64_t group = 0; group < count; group++) {
      const int first = queries * group / count, end = queries * (group + 1) / count;
      groups.push_back({sequence, key_head, first, end - first});
    }
  }
}

Pick sample(const Device& device, const float* logits, int size, const Sampling& sampling) {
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
  return device.kernels.sample(logits, size, sampling, floor);
}

}  // namespace mtplx
