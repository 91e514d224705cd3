// The multi-row matmul: each weight is unpacked once and applied to several rows.
//
// Against quantized weights, inputs become integers with a scale for each group: int16, which keeps
// about five digits, or int8 where that is faster (see byte_sums.h).
#pragma once

#include "byte_sums.h"

namespace mtplx {
namespace {

void prepare(const Matrix& matrix, const float* row, uint32_t* prepared) {
  if (matrix.bits > 8) return (void)__builtin_memcpy(prepared, row, matrix.inputs * sizeof(float));
  auto kernel = matrix.bits == 4 ? prepare_groups<4, int16_t> : prepare_groups<8, int16_t>;
  if (takes_bytes(matrix)) kernel = matrix.bits == 4 ? prepare_groups<4, int8_t> : prepare_runs;
  kernel(matrix, row, prepared);
}

template <int BITS, bool BYTES, int ROWS, int VECTORS>
INLINE void sum_quantized(const Matrix matrix, const uint32_t* line, const uint32_t* first,
                          Prefetcher& prefetch, Floats (&totals)[ROWS][VECTORS]) {
  constexpr bool SCALED_BY_ROW = BYTES && HAS_MULTIPLES<BITS>;
  Inputs<ROWS> x;
  UNROLLED for (int r = 0; r < ROWS; r++) x.rows[r] = first + size_t(r) * matrix.inputs;
  for (int done = 0; done < matrix.inputs; done += matrix.group, x.skip(2)) {
    Ints sums[ROWS][VECTORS] = {};
    if constexpr (BYTES) {
      sum_byte_group<BITS>(line, matrix.tile_words, matrix.group * BITS / 32, x, prefetch, sums);
    } else {
      sum_group<BITS>(line, matrix.group * BITS / 32, x, prefetch, sums);
    }
    prefetch();
    Floats scales[VECTORS], biases[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      const uint32_t* own = line + place_of(v, matrix.tile_words);
      const Words word = load<Words>(own);
      scales[v] = (Floats)(matrix.wide_scales ? word : word << 16);
      biases[v] = (Floats)(matrix.wide_scales ? load<Words>(own + TILE) : word & 0xffff0000);
      if (BYTES && BYTE_SUMS == ByteSums::centered) biases[v] += 128 * scales[v];
    }
    line += matrix.wide_scales ? 2 * TILE : TILE;
    UNROLLED for (int r = 0; r < ROWS; r++) {
      const Floats scale = (Floats)x.word(r, 0), total = (Floats)x.word(r, 1);
      UNROLLED for (int v = 0; v < VECTORS; v++) {
        Floats product = __builtin_convertvector(sums[r][v], Floats);
        if (!SCALED_BY_ROW) product *= scale;
        totals[r][v] = madd(product, scales[v], madd(biases[v], total, totals[r][v]));
      }
    }
  }
  UNROLLED for (int r = 0; r < (SCALED_BY_ROW ? ROWS : 0); r++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) totals[r][v] *= (Floats)x.word(r, -2);
  }
}

template <int BITS, int ROWS>
INLINE void sum_floats(const Matrix& matrix, const uint32_t* line, const uint32_t* x,
                       Prefetcher& prefetch, Floats (&totals)[ROWS][PER_TILE]) {
  const size_t stride = matrix.inputs;
  for (size_t k = 0; k < stride; k += 32 / BITS, line += TILE) {
    prefetch();
    UNROLLED for (int j = 0; j < 32 / BITS; j++) {
      UNROLLED for (int v = 0; v < PER_TILE; v++) {
        Words word = load<Words>(line + v * LANES);
        Floats weight = (Floats)(BITS == 32 ? word : j == 0 ? word << 16 : word & 0xffff0000);
        UNROLLED for (int r = 0; r < ROWS; r++) {
          totals[r][v] = madd(weight, splat(load<float>(x + r * stride + k + j)), totals[r][v]);
        }
      }
    }
  }
}

template <int BITS, bool BYTES, int ROWS, int VECTORS>
__attribute__((noinline)) void multiply_rows(const Matrix& matrix, int tile, const uint32_t* x,
                                             Prefetcher prefetch, float* out, bool accumulate) {
  Floats totals[ROWS][VECTORS];
  UNROLLED for (int r = 0; r < ROWS; r++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      float* to = out + size_t(r) * matrix.stride + tile * TILE + v * LANES;
      if (v % PER_TILE == 0) __builtin_prefetch(to, 1);
      totals[r][v] = Floats{};
    }
  }
  const uint32_t* line = matrix.words + tile * matrix.tile_words;
  if constexpr (BITS <= 8) {
    sum_quantized<BITS, BYTES>(matrix, line, x, prefetch, totals);
  } else {
    sum_floats<BITS>(matrix, line, x, prefetch, totals);
  }
  UNROLLED for (int v = 0; v < VECTORS; v++) {
    int column = tile * TILE + v * LANES, left = matrix.outputs - column;
    UNROLLED for (int r = 0; r < ROWS; r++) {
      float* to = out + size_t(r) * matrix.stride + column;
      Floats y = totals[r][v];
      if (matrix.bias) y += load_some(matrix.bias + column, left);
      if (accumulate) y += load_some(to, left);
      store_some(to, y, left);
    }
  }
}

template <int BITS, bool BYTES, int TILES>
INLINE void multiply_tiles(const Matrix& matrix, int tile, const uint32_t* x, int rows, float* out,
                           bool accumulate) {
  constexpr int MOST = TILES > 1 ? MAX_WIDE_ROWS : BITS <= 8 ? MAX_INTEGER_ROWS : MAX_ROWS;
  const int passes = (rows + MOST - 1) / MOST;
  const size_t step = (4 * TILES * TILE + passes - 1) / passes;
  // One pass reads some way ahead of itself. Several share the fetching of the next tiles.
  const size_t near = LANES == 16 ? 512 * rows : rows == 1 && LANES == 8 ? 256 : 512;
  const size_t lead = passes > 1 ? TILES * matrix.tile_words : near;
  const char* ahead = (const char*)(matrix.words + tile * matrix.tile_words + lead);
  for (int pass = 0, first = 0; pass < passes; pass++) {
    int count = (rows - first) / (passes - pass);
    Prefetcher prefetch{ahead + pass * step * (matrix.tile_words / TILE), step};
    with_constant<MOST>(count, [&]<int ROWS>() {
      multiply_rows<BITS, BYTES, ROWS, TILES * PER_TILE>(
          matrix, tile, x + size_t(first) * matrix.inputs, prefetch,
          out + size_t(first) * matrix.stride, accumulate);
    });
    first += count;
  }
}

template <int BITS, bool BYTES = false>
void multiply_pair(const Matrix& matrix, int pair, const uint32_t* x, int rows, float* out,
                   bool accumulate) {
  const bool is_whole = (2 * pair + 1) * TILE < matrix.outputs;
  if constexpr (BYTES && WIDE > 1) {
    if (is_whole && rows > MAX_INTEGER_ROWS) {
      return multiply_tiles<BITS, BYTES, WIDE>(matrix, 2 * pair, x, rows, out, accumulate);
    }
  }
  for (int tile = 2 * pair; tile <= 2 * pair + is_whole; tile++) {
    multiply_tiles<BITS, BYTES, 1>(matrix, tile, x, rows, out, accumulate);
  }
}

void multiply(const Matrix& matrix, int pair, const uint32_t* x, int rows, float* out,
              bool accumulate) {
  const bool bytes = takes_bytes(matrix);
  auto kernel = matrix.bits == 4    ? (bytes ? multiply_pair<4, HAS_BYTE_SUMS> : multiply_pair<4>)
                : matrix.bits == 8  ? (bytes ? multiply_pair<8, HAS_BYTE_SUMS> : multiply_pair<8>)
                : matrix.bits == 16 ? multiply_pair<16>
                                    : multiply_pair<32>;
  kernel(matrix, pair, x, rows, out, accumulate);
}

// The nearest bfloat16 that is at least as far from zero.
INLINE float bfloat_outwards(float x) {
  uint32_t bits = (load<uint32_t>(&x) + 0xffff) & 0xffff0000;
  return load<float>(&bits);
}

INLINE float bfloat_nearest(float x) {
  uint32_t bits = (load<uint32_t>(&x) + 0x8000) & 0xffff0000;
  return load<float>(&bits);
}

INLINE Floats levels_of(const float* weights, float scale, float bias, float steps) {
  return smaller(larger(rounded((load<Floats>(weights) - bias) / scale), Floats{}), splat(steps));
}

// With 16 levels, spanning the extremes is not the best use of them. This tries grids that are a
// little wider and narrower, fits a line through the levels that each gives, and keeps the best.
void fit_grid(const float* group, int size, bool wide_scales, float* scale, float* bias) {
  const float low = *bias, range = 15 * *scale;
  auto error_of = [&](float scale, float bias) {
    Floats squares{};
    for (int i = 0; i < size; i += LANES) {
      Floats error = levels_of(group + i, scale, bias, 15) * scale + bias - load<Floats>(group + i);
      squares += error * error;
    }
    return sum(squares);
  };
  float least = error_of(*scale, *bias);
  for (int trial = 0; trial < 18; trial++) {
    const float step = range / (14.6f + trial / 3 * 0.4f);
    const float start = low + (range - 15 * step) * (trial % 3) / 2;
    Floats levels{}, squares{}, weights{}, products{};
    for (int i = 0; i < size; i += LANES) {
      const Floats level = levels_of(group + i, step, start, 15), weight = load<Floats>(group + i);
      levels += level, squares += level * level, weights += weight, products += level * weight;
    }
    const float spread = size * sum(squares) - sum(levels) * sum(levels);
    float slope = (size * sum(products) - sum(levels) * sum(weights)) / spread;
    if (!(spread > 0 && slope > 1e-20f)) continue;
    if (!wide_scales) slope = bfloat_nearest(slope);
    float intercept = (sum(weights) - slope * sum(levels)) / size;
    if (!wide_scales) intercept = bfloat_nearest(intercept);
    const float error = error_of(slope, intercept);
    if (error < least) least = error, *scale = slope, *bias = intercept;
  }
}

// Levels are chosen after the scale and bias are rounded for storage, so that adds no error.
void quantize(const float* group, int size, int bits, bool wide_scales, bool fit, uint32_t* words,
              float* scale, float* bias) {
  Floats top = splat(-INF), bottom{};
  for (int i = 0; i < size; i += LANES) {
    top = larger(top, load<Floats>(group + i));
    bottom = smaller(bottom, load<Floats>(group + i));
  }
  const float steps = (1 << bits) - 1;
  *bias = wide_scales ? -maximum(-bottom) : bfloat_outwards(-maximum(-bottom));
  *scale = larger((maximum(top) - *bias) / steps, 1e-20f);
  if (!wide_scales) *scale = bfloat_outwards(*scale);
  if (fit && bits == 4) fit_grid(group, size, wide_scales, scale, bias);
  uint8_t levels[128];
  typedef uint8_t Bytes __attribute__((vector_size(LANES)));
  for (int i = 0; i < size; i += LANES) {
    Floats level = levels_of(group + i, *scale, *bias, steps);
    store(levels + i, __builtin_convertvector(__builtin_convertvector(level, Ints), Bytes));
  }
  if (bits == 4) {
    for (int i = 0; i < size / 2; i++) levels[i] = levels[2 * i] | levels[2 * i + 1] << 4;
  }
  __builtin_memcpy(words, levels, size * bits / 8);
}

}  // namespace
}  // namespace mtplx
