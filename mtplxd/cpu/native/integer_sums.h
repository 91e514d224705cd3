// The inner loop of the quantized matmul: exact sums of weights times int16 inputs.
#pragma once

#include "simd.h"

namespace mtplx {
namespace {

// Asks for weights before they are needed, so that memory and arithmetic overlap.
struct Prefetcher {
  const char* next;
  size_t step;
  INLINE void operator()() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
// The loops are in assembly, because they need all 16 registers, and compilers spill. Registers 0
// to 11 are the sums, 12 and 13 the weights, and 14 a word of inputs. `text` defines ROW and
// UNPACK.
// clang-format off
#define SUM_LOOP(text, ...)                                                                        \
  const uint32_t* x3 = x + 3 * stride;                                                             \
  asm volatile(SUM_MACROS text "\n.irp name, ROW, UNPACK, EACH_ROW, EACH_SUM, CLEAR, SAVE\n"       \
               ".purgem \\name\n.endr"                                                             \
               : [line] "+&r"(line), [lines] "+&r"(lines), [x] "+&r"(x), [x3] "+&r"(x3),           \
                 [next] "+&r"(prefetch.next)                                                       \
               : [stride] "r"(stride), [step] "r"(prefetch.step), [sums] "r"(sums),                \
                 [rows] "i"(ROWS), [bits] "i"(BITS), __VA_ARGS__                                   \
               : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",   \
                 "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")
#define SUM_MACROS                                                                                 \
  ".macro EACH_ROW word\n"                                                                         \
  "  ROW 0, 0, 1, 4*\\word(%[x])\n"                                                                \
  "  ROW 1, 2, 3, 4*\\word(%[x],%[stride],4)\n"                                                    \
  "  ROW 2, 4, 5, 4*\\word(%[x],%[stride],8)\n"                                                    \
  "  ROW 3, 6, 7, 4*\\word(%[x3])\n"                                                               \
  "  ROW 4, 8, 9, 4*\\word(%[x3],%[stride],4)\n"                                                   \
  "  ROW 5, 10, 11, 4*\\word(%[x3],%[stride],8)\n"                                                 \
  ".endm\n"                                                                                        \
  ".macro EACH_SUM do\n"                                                                           \
  "  .irp sum, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11\n"                                             \
  "    .if \\sum < 2 * %c[rows]\n"                                                                 \
  "      \\do \\sum\n"                                                                             \
  "    .endif\n"                                                                                   \
  "  .endr\n"                                                                                      \
  ".endm\n"                                                                                        \
  ".macro CLEAR sum\n vpxor %%xmm\\sum, %%xmm\\sum, %%xmm\\sum\n.endm\n"                           \
  ".macro SAVE sum\n vmovdqa %%ymm\\sum, 32*\\sum(%[sums])\n.endm\n"
// clang-format on

// The exact integer sums of one group. Leaves `line` and `x` at the group's scales.
template <int BITS, int ROWS>
INLINE void sum_group(const uint32_t*& line, int lines, const uint32_t*& x, size_t stride,
                      Prefetcher& prefetch, Ints (&sums)[ROWS][PER_TILE]) {
  static constexpr Shorts MASK = Shorts{} + uint16_t((1 << BITS) - 1);
  SUM_LOOP(R"(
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
    EACH_SUM CLEAR
  1:
    prefetcht1 (%[next])
    .irp pair, 0, 1, 2, 3
      .if \pair < %c[pairs]
        UNPACK \pair, 0, 12
        UNPACK \pair, 32, 13
        EACH_ROW \pair
      .endif
    .endr
    add %[step], %[next]
    add $(4 * %c[pairs]), %[x]
    add $(4 * %c[pairs]), %[x3]
    add $64, %[line]
    dec %[lines]
    jnz 1b
    EACH_SUM SAVE)",
           [mask] "m"(MASK), [pairs] "i"(16 / BITS));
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
        Ints weights =
            (Ints)(load<Shorts>(line + v * LANES) >> (j * BITS) & uint16_t((1 << BITS) - 1));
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

}  // namespace
}  // namespace mtplx
