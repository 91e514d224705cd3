// The inner loop of the quantized matmul: exact sums of weights times integer inputs.
#pragma once

#include "simd.h"

namespace mtplx {
namespace {

// Asks for the next tile while this one is in use, so that memory and arithmetic overlap.
struct Prefetcher {
  const char* next;
  size_t step;
  INLINE void operator()() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

// Follows each group of prepared inputs.
struct GroupEnd {
  float scale, total;
  // For int8: what each half of a word would sum to if every weight were 8.
  int16_t middles[2];
};

// A line is read in INPUT / BITS steps. Each shifts and masks the words, which leaves one weight
// in each INPUT bits, and multiplies them by the next word of inputs.
template <int BITS, int INPUT>
constexpr uint16_t MASK = INPUT == 8 ? 0x0f0f : (1 << BITS) - 1;

// Sums one group. Leaves `line` at the group's scales, and `x` at its GroupEnd.
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
// In assembly, because it needs all 16 registers, and compilers spill. Registers 0 to 11 are the
// sums, 12 and 13 the weights, and 14 a word of inputs.
template <int BITS, int INPUT, int ROWS>
INLINE void sum_group(const uint32_t*& line, int lines, const uint32_t*& x, size_t stride,
                      Prefetcher& prefetch, Ints (&sums)[ROWS][PER_TILE]) {
  static constexpr Shorts mask = Shorts{} + MASK<BITS, INPUT>;
  const uint32_t* x3 = x + 3 * stride;
  asm volatile(R"(
    .macro ROW row, low, high, input:vararg
      .if \row < %c[rows]
        vpbroadcastd \input, %%ymm14
        .if %c[bytes]
          vpmaddubsw %%ymm14, %%ymm12, %%ymm15
          vpmaddubsw %%ymm14, %%ymm13, %%ymm14
          vpaddw %%ymm15, %%ymm\low, %%ymm\low
          vpaddw %%ymm14, %%ymm\high, %%ymm\high
        .else
          vpmaddwd %%ymm14, %%ymm12, %%ymm15
          vpmaddwd %%ymm14, %%ymm13, %%ymm14
          vpaddd %%ymm15, %%ymm\low, %%ymm\low
          vpaddd %%ymm14, %%ymm\high, %%ymm\high
        .endif
      .endif
    .endm
    .macro UNPACK step, offset, to
      vmovdqa \offset(%[line]), %%ymm\to
      .if \step > 0
        vpsrlw $(\step * %c[bits]), %%ymm\to, %%ymm\to
      .endif
      .if %c[bytes] || \step + 1 < %c[steps]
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
    .irp step, 0, 1, 2, 3
      .if \step < %c[steps]
        UNPACK \step, 0, 12
        UNPACK \step, 32, 13
        ROW 0, 0, 1, 4*\step(%[x])
        ROW 1, 2, 3, 4*\step(%[x],%[stride],4)
        ROW 2, 4, 5, 4*\step(%[x],%[stride],8)
        ROW 3, 6, 7, 4*\step(%[x3])
        ROW 4, 8, 9, 4*\step(%[x3],%[stride],4)
        ROW 5, 10, 11, 4*\step(%[x3],%[stride],8)
      .endif
    .endr
    add %[step], %[next]
    add $(4 * %c[steps]), %[x]
    add $(4 * %c[steps]), %[x3]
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
      : [stride] "r"(stride), [step] "r"(prefetch.step), [sums] "r"(sums), [mask] "m"(mask),
        [rows] "i"(ROWS), [bits] "i"(BITS), [steps] "i"(INPUT / BITS), [bytes] "i"(int(INPUT == 8))
      : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
        "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
  // Sums of int8 wrap around in 16 bits. Less their middle they are within 32 * 8 * 127, so exact.
  UNROLLED for (int r = 0; INPUT == 8 && r < ROWS; r++) {
    const Shorts middles = (Shorts)(Ints{} + load<int32_t>(((const GroupEnd*)(x + r * stride))->middles));
    auto widened = [](Shorts halves) { return (Ints)_mm256_madd_epi16((__m256i)halves, _mm256_set1_epi16(1)); };
    UNROLLED for (int v = 0; v < PER_TILE; v++) sums[r][v] = widened((Shorts)sums[r][v] - middles) + widened(middles);
  }
}
#else
// Multiplies the INPUT-bit parts of each lane, and adds them all to the lane's sum.
template <int INPUT>
INLINE Ints madd_parts(Ints weights, Ints inputs, Ints sum) {
#ifdef __AVX512VNNI__
  if (INPUT == 8) return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
#else
  UNROLLED for (int shift = 0; shift < 32; shift += INPUT) {
    sum += (weights << shift >> (32 - INPUT)) * (inputs << shift >> (32 - INPUT));
  }
  return sum;
#endif
}

template <int BITS, int INPUT, int ROWS>
INLINE void sum_group(const uint32_t*& line, int lines, const uint32_t*& x, size_t stride,
                      Prefetcher& prefetch, Ints (&sums)[ROWS][PER_TILE]) {
  // Two chains of additions, so that a lone row does not wait for its own last sum.
  constexpr int STEPS = INPUT / BITS, CHAINS = PER_TILE > 1 ? 1 : 2;
  Ints chains[CHAINS][ROWS][PER_TILE] = {};
  for (int i = 0; i < lines; i++, line += TILE, x += STEPS) {
    prefetch();
    UNROLLED for (int j = 0; j < STEPS; j++) {
      UNROLLED for (int v = 0; v < PER_TILE; v++) {
        Ints weights = (Ints)(load<Shorts>(line + v * LANES) >> (j * BITS) & MASK<BITS, INPUT>);
        UNROLLED for (int r = 0; r < ROWS; r++) {
          Ints& chain = chains[j % CHAINS][r][v];
          chain = madd_parts<INPUT>(weights, Ints{} + int32_t(x[r * stride + j]), chain);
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

}  // namespace
}  // namespace mtplx
