// The multi-row matmul: each weight is unpacked once and applied to several rows.
//
// Against quantized weights, inputs become int16 with a scale for each group. That keeps about
// five digits, and on AVX2 an int16 product costs no more than an int8 one.
#pragma once

#include "simd.h"

namespace mtplx {
namespace {

// A prepared group is size / 2 words of int16 pairs, then its scale, then its sum. A pair holds
// the inputs of the two weights that one shift and mask leaves in a word's halves.
template <int BITS>
void prepare_groups(const Matrix& matrix, const float* row, uint32_t* prepared) {
  constexpr int PAIRS = 16 / BITS;
  const int size = matrix.group;
  for (const float* end = row + matrix.inputs; row < end; row += size, prepared += size / 2 + 2) {
    Floats top{}, total{};
    for (int i = 0; i < size; i += LANES) top = larger((Floats)(load<Words>(row + i) << 1 >> 1), top);
    float scale = larger(maximum(top), 1e-30f) / 32767, inverse = 1 / scale;
    int32_t levels[128];
    for (int i = 0; i < size; i += LANES) {
      Floats level = rounded(load<Floats>(row + i) * inverse);
      total += level;
      store(levels + i, __builtin_convertvector(level, Ints));
    }
    for (int i = 0; i < size; i += 2 * PAIRS) {
      UNROLLED for (int j = 0; j < PAIRS; j++) {
        prepared[i / 2 + j] = uint16_t(levels[i + j]) | uint32_t(levels[i + j + PAIRS]) << 16;
      }
    }
    store(prepared + size / 2, scale);
    store(prepared + size / 2 + 1, scale * sum(total));
  }
}

void prepare(const Matrix& matrix, const float* row, uint32_t* prepared) {
  if (matrix.bits == 4) return prepare_groups<4>(matrix, row, prepared);
  if (matrix.bits == 8) return prepare_groups<8>(matrix, row, prepared);
  __builtin_memcpy(prepared, row, matrix.inputs * sizeof(float));
}

// Asks for the next tile while this one is in use, so that memory and arithmetic overlap.
struct Prefetcher {
  const char* next;
  size_t step;
  INLINE void operator()() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

// The exact integer sums of one group. Leaves `line` and `x` at the group's scales.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
// In assembly, because it needs all 16 registers, and compilers spill. Registers 0 to 11 are the
// sums, 12 and 13 the weights, and 14 a pair of inputs.
template <int BITS, int ROWS>
INLINE void sum_group(const uint32_t*& line, int lines, const uint32_t*& x, size_t stride,
                      Prefetcher& prefetch, Ints (&sums)[ROWS][PER_TILE]) {
  static constexpr Shorts MASK = Shorts{} + uint16_t((1 << BITS) - 1);
  const uint32_t* x3 = x + 3 * stride;
  asm volatile(R"(
    .macro ROW row, low, high, input:vararg
      .if \row < %c[rows]
        vpbroadcastd \input, %%ymm14
        vpmaddwd %%ymm12, %%ymm14, %%ymm15
        vpmaddwd %%ymm13, %%ymm14, %%ymm14
        vpaddd %%ymm15, %%ymm\low, %%ymm\low
        vpaddd %%ymm14, %%ymm\high, %%ymm\high
      .endif
    .endm
    .macro UNPACK pair, offset, to
      vmovdqa \offset(%[line]), %%ymm\to
      .if \pair > 0
        vpsrlw $(\pair * %c[bits]), %%ymm\to, %%ymm\to
      .endif
      .if \pair + 1 < %c[pairs]
        vpand %[mask], %%ymm\to, %%ymm\to
      .endif
    .endm
    .irp sum, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
      .if \sum < 2 * %c[rows]
        vpxor %%xmm\sum, %%xmm\sum, %%xmm\sum
      .endif
    .endr
  1:
    prefetcht1 (%[next])
    .irp pair, 0, 1, 2, 3
      .if \pair < %c[pairs]
        UNPACK \pair, 0, 12
        UNPACK \pair, 32, 13
        ROW 0, 0, 1, 4*\pair(%[x])
        ROW 1, 2, 3, 4*\pair(%[x],%[stride],4)
        ROW 2, 4, 5, 4*\pair(%[x],%[stride],8)
        ROW 3, 6, 7, 4*\pair(%[x3])
        ROW 4, 8, 9, 4*\pair(%[x3],%[stride],4)
        ROW 5, 10, 11, 4*\pair(%[x3],%[stride],8)
      .endif
    .endr
    add %[step], %[next]
    add $(4 * %c[pairs]), %[x]
    add $(4 * %c[pairs]), %[x3]
    add $64, %[line]
    dec %[lines]
    jnz 1b
    .irp sum, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
      .if \sum < 2 * %c[rows]
        vmovdqa %%ymm\sum, 32*\sum(%[sums])
      .endif
    .endr
    .purgem ROW
    .purgem UNPACK)"
      : [line] "+&r"(line), [lines] "+&r"(lines), [x] "+&r"(x), [x3] "+&r"(x3),
        [next] "+&r"(prefetch.next)
      : [stride] "r"(stride), [step] "r"(prefetch.step), [sums] "r"(sums), [mask] "m"(MASK),
        [rows] "i"(ROWS), [bits] "i"(BITS), [pairs] "i"(16 / BITS)
      : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
        "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
}
#else
template <int BITS, int ROWS>
INLINE void sum_group(const uint32_t*& line, int lines, const uint32_t*& x, size_t stride,
                      Prefetcher& prefetch, Ints (&sums)[ROWS][PER_TILE]) {
  // Two chains of additions, so that a lone row does not wait for its own last sum.
  constexpr int PAIRS = 16 / BITS, CHAINS = PER_TILE > 1 ? 1 : 2;
  Ints chains[CHAINS][ROWS][PER_TILE] = {};
  for (int i = 0; i < lines; i++, line += TILE, x += PAIRS) {
    prefetch();
    UNROLLED for (int j = 0; j < PAIRS; j++) {
      UNROLLED for (int v = 0; v < PER_TILE; v++) {
        Ints weights = (Ints)(load<Shorts>(line + v * LANES) >> (j * BITS) & uint16_t((1 << BITS) - 1));
        UNROLLED for (int r = 0; r < ROWS; r++) {
          Ints& chain = chains[j % CHAINS][r][v];
          chain = madd_pairs(weights, Ints{} + int32_t(x[r * stride + j]), chain);
        }
      }
    }
  }
  UNROLLED for (int r = 0; r < ROWS; r++) {
    UNROLLED for (int v = 0; v < PER_TILE; v++) {
      sums[r][v] = CHAINS > 1 ? chains[0][r][v] + chains[CHAINS - 1][r][v] : chains[0][r][v];
    }
  }
}
#endif

template <int BITS, int ROWS>
INLINE void sum_quantized(const Matrix matrix, const uint32_t* line, const uint32_t* x,
                          Prefetcher& prefetch, Floats (&totals)[ROWS][PER_TILE]) {
  const size_t stride = matrix.inputs;
  for (int done = 0; done < matrix.inputs; done += matrix.group, x += 2) {
    Ints sums[ROWS][PER_TILE];
    sum_group<BITS>(line, matrix.group * BITS / 32, x, stride, prefetch, sums);
    prefetch();
    Floats scales[PER_TILE], biases[PER_TILE];
    UNROLLED for (int v = 0; v < PER_TILE; v++) {
      Words word = load<Words>(line + v * LANES);
      scales[v] = (Floats)(matrix.wide_scales ? word : word << 16);
      biases[v] = (Floats)(matrix.wide_scales ? load<Words>(line + TILE + v * LANES) : word & 0xffff0000);
    }
    line += matrix.wide_scales ? 2 * TILE : TILE;
    UNROLLED for (int r = 0; r < ROWS; r++) {
      const Floats scale = splat(load<float>(x + r * stride)), total = splat(load<float>(x + r * stride + 1));
      UNROLLED for (int v = 0; v < PER_TILE; v++) {
        Floats product = __builtin_convertvector(sums[r][v], Floats) * scale;
        totals[r][v] = madd(product, scales[v], madd(biases[v], total, totals[r][v]));
      }
    }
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

template <int BITS, int ROWS>
__attribute__((noinline)) void multiply_rows(const Matrix& matrix, int tile, const uint32_t* x,
                                             Prefetcher prefetch, float* out, bool accumulate) {
  Floats totals[ROWS][PER_TILE];
  UNROLLED for (int r = 0; r < ROWS; r++) {
    UNROLLED for (int v = 0; v < PER_TILE; v++) totals[r][v] = Floats{};
  }
  const uint32_t* line = matrix.words + tile * matrix.tile_words;
  if constexpr (BITS <= 8) {
    sum_quantized<BITS>(matrix, line, x, prefetch, totals);
  } else {
    sum_floats<BITS>(matrix, line, x, prefetch, totals);
  }
  UNROLLED for (int v = 0; v < PER_TILE; v++) {
    int column = tile * TILE + v * LANES, left = matrix.outputs - column;
    UNROLLED for (int r = 0; r < ROWS; r++) {
      float* to = out + size_t(r) * matrix.outputs + column;
      Floats y = totals[r][v];
      if (matrix.bias) y += load_some(matrix.bias + column, left);
      if (accumulate) y += load_some(to, left);
      store_some(to, y, left);
    }
  }
}

void multiply(const Matrix& matrix, int tile, const uint32_t* x, int rows, float* out,
              bool accumulate) {
  const int passes = (rows + MAX_ROWS - 1) / MAX_ROWS;
  const size_t step = (4 * TILE + passes - 1) / passes;
  const char* next_tile = (const char*)(matrix.words + (tile + 1) * matrix.tile_words);
  for (int pass = 0, first = 0; pass < passes; pass++) {
    int count = (rows - first) / (passes - pass);
    Prefetcher prefetch{next_tile + pass * step * (matrix.tile_words / TILE), step};
    with_constant<MAX_ROWS>(count, [&]<int ROWS>() {
      auto kernel = matrix.bits == 4    ? multiply_rows<4, ROWS>
                    : matrix.bits == 8  ? multiply_rows<8, ROWS>
                    : matrix.bits == 16 ? multiply_rows<16, ROWS>
                                        : multiply_rows<32, ROWS>;
      kernel(matrix, tile, x + size_t(first) * matrix.inputs, prefetch,
             out + size_t(first) * matrix.outputs, accumulate);
    });
    first += count;
  }
}

// The nearest bfloat16 that is at least as far from zero.
INLINE float bfloat_outwards(float x) {
  uint32_t bits = (load<uint32_t>(&x) + 0xffff) & 0xffff0000;
  return load<float>(&bits);
}

// Levels are chosen after the scale and bias are rounded for storage, so that adds no error.
void quantize(const float* group, int size, int bits, bool wide_scales, uint32_t* words,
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
  uint8_t levels[128];
  typedef uint8_t Bytes __attribute__((vector_size(LANES)));
  for (int i = 0; i < size; i += LANES) {
    Floats level = smaller(rounded((load<Floats>(group + i) - *bias) / *scale), splat(steps));
    store(levels + i, __builtin_convertvector(__builtin_convertvector(level, Ints), Bytes));
  }
  if (bits == 4) {
    for (int i = 0; i < size / 2; i++) levels[i] = levels[2 * i] | levels[2 * i + 1] << 4;
  }
  __builtin_memcpy(words, levels, size * bits / 8);
}

}  // namespace
}  // namespace mtplx
