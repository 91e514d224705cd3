// The quantized matmul with 8-bit inputs, which on AVX2 takes far fewer instructions than int16.
//
// vpmaddubsw saturates the sum of two neighbouring products at 16 bits. So a group's scale is
// chosen to keep the sum of any two neighbouring inputs within 128, which costs about a third of a
// bit. With 4-bit weights, that also leaves room to add up 64 products in 16 bits.
#pragma once

#include "integer_sums.h"

namespace mtplx {
namespace {

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
constexpr bool HAS_BYTE_SUMS = true;
constexpr Shorts ONES = Shorts{} + 1, NIBBLES = Shorts{} + 0x0f0f;

// A prepared group is size / 4 words of int8, then its scale, then its sum. Beside 4-bit weights,
// each eight inputs are ordered as a word's low nibbles, then its high ones.
template <int BITS>
void prepare_bytes(const Matrix& matrix, const float* row, uint32_t* prepared) {
  const int size = matrix.group;
  auto read = [](const float* from) INLINED -> Floats {
    const __m256 x = _mm256_loadu_ps(from);
    return BITS == 8 ? x : _mm256_permutevar8x32_ps(x, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
  };
  auto magnitude = [](Floats x) INLINED { return (Floats)((Words)x << 1 >> 1); };
  for (const float* end = row + matrix.inputs; row < end; row += size, prepared += size / 4 + 2) {
    Floats top{}, total{};
    for (int i = 0; i < size; i += LANES) {
      const Floats x = read(row + i), neighbours = _mm256_permute_ps(x, 0b10110001);
      top = larger(larger(magnitude(x), magnitude(x + neighbours)), top);
    }
    const float scale = larger(maximum(top), 1e-30f) / 127, inverse = 1 / scale;
    for (int i = 0; i < size; i += LANES) {
      const Floats level = rounded(read(row + i) * inverse);
      const __m256i words = _mm256_cvtps_epi32(level);
      const __m128i shorts =
          _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
      _mm_storel_epi64((__m128i*)(prepared + i / 4), _mm_packs_epi16(shorts, shorts));
      total += level;
    }
    store(prepared + size / 4, scale);
    store(prepared + size / 4 + 1, scale * sum(total));
  }
}

// As sum_group, with the same use of registers.
template <int BITS, int ROWS>
INLINE void sum_byte_group(const uint32_t*& line, int lines, const uint32_t*& x, size_t stride,
                           Prefetcher& prefetch, Ints (&sums)[ROWS][PER_TILE]) {
  SUM_LOOP(R"(
    .macro ROW row, low, high, input:vararg
      .if \row < %c[rows]
        vpbroadcastd \input, %%ymm14
        vpmaddubsw %%ymm14, %%ymm12, %%ymm15
        vpmaddubsw %%ymm14, %%ymm13, %%ymm14
        .if %c[bits] == 8
          vpmaddwd %[ones], %%ymm15, %%ymm15
          vpmaddwd %[ones], %%ymm14, %%ymm14
          vpaddd %%ymm15, %%ymm\low, %%ymm\low
          vpaddd %%ymm14, %%ymm\high, %%ymm\high
        .else
          vpaddw %%ymm15, %%ymm\low, %%ymm\low
          vpaddw %%ymm14, %%ymm\high, %%ymm\high
        .endif
      .endif
    .endm
    .macro UNPACK word, half, to
      vmovdqa (\word*%c[bits]/8*64+\half*32)(%[line]), %%ymm\to
      .if %c[bits] == 4
        .if \word & 1
          vpsrlw $4, %%ymm\to, %%ymm\to
        .endif
        vpand %[nibbles], %%ymm\to, %%ymm\to
      .endif
    .endm
    EACH_SUM CLEAR
  1:
    .irp word, 0, 1, 2, 3
      .if %c[bits] == 8 || (\word & 1) == 0
        prefetcht1 (%[next])
        add %[step], %[next]
      .endif
      UNPACK \word, 0, 12
      UNPACK \word, 1, 13
      EACH_ROW \word
    .endr
    add $16, %[x]
    add $16, %[x3]
    add $(32 * %c[bits]), %[line]
    sub $(%c[bits] / 2), %[lines]
    jnz 1b
    .macro FINISH sum
      .if %c[bits] == 4
        vpmaddwd %[ones], %%ymm\sum, %%ymm\sum
      .endif
      SAVE \sum
    .endm
    EACH_SUM FINISH
    .purgem FINISH)",
           [ones] "m"(ONES), [nibbles] "m"(NIBBLES));
}
#else
constexpr bool HAS_BYTE_SUMS = false;

template <int BITS>
void prepare_bytes(const Matrix&, const float*, uint32_t*) {}

template <int BITS, int ROWS>
INLINE void sum_byte_group(const uint32_t*&, int, const uint32_t*&, size_t, Prefetcher&,
                           Ints (&)[ROWS][PER_TILE]) {}
#endif

// A narrow matrix takes little time anyway, and has few inputs for their errors to cancel over.
// In an 8-bit output matrix, the error would go straight into the logits and be their largest.
INLINE bool takes_bytes(const Matrix& matrix) {
  const bool gives_logits = matrix.outputs >= 32000 && matrix.outputs > 12 * matrix.inputs;
  return HAS_BYTE_SUMS && matrix.inputs >= 512 && matrix.group <= 64 &&
         (matrix.bits == 4 || (matrix.bits == 8 && !gives_logits));
}

}  // namespace
}  // namespace mtplx
