// The quantized matmul with 8-bit inputs, of which one instruction takes twice as many as of int16.
#pragma once

#include "integer_sums.h"

namespace mtplx {
namespace {

// madd_bytes adds to c the products of a's unsigned bytes and b's signed ones, four to a lane.
// With `shorts`, each half of a lane takes two of them, and has only 16 bits for its sum. With
// `centered`, both sides must be signed, so 128 is taken from each of a's.
enum class ByteSums { none, plain, shorts, centered };
#if defined(__AVX512VNNI__)
constexpr ByteSums BYTE_SUMS = ByteSums::plain;
INLINE Ints madd_bytes(Ints a, Ints b, Ints c) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)c, (__m512i)a, (__m512i)b);
}
#elif defined(__AVXVNNI__)
constexpr ByteSums BYTE_SUMS = ByteSums::plain;
INLINE Ints madd_bytes(Ints a, Ints b, Ints c) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)c, (__m256i)a, (__m256i)b);
}
#elif defined(__AVX2__)
constexpr ByteSums BYTE_SUMS = ByteSums::shorts;
INLINE Ints madd_bytes(Ints a, Ints b, Ints c) {
  return (Ints)((Shorts)c + (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b));
}
#elif defined(WITH_NEON) && defined(__ARM_FEATURE_DOTPROD)
constexpr ByteSums BYTE_SUMS = ByteSums::centered;
INLINE Ints madd_bytes(Ints a, Ints b, Ints c) {
  return vdotq_s32(c, (int8x16_t)((Words)a ^ 0x80808080), (int8x16_t)b);
}
#else
constexpr ByteSums BYTE_SUMS = ByteSums::none;
INLINE Ints madd_bytes(Ints, Ints, Ints) { __builtin_trap(); }
#endif

constexpr bool HAS_BYTE_SUMS = BYTE_SUMS != ByteSums::none;
constexpr int RUN = 4;  // lines whose products are added up before 16-bit sums are widened
template <int BITS>
constexpr bool HAS_MULTIPLES = BYTE_SUMS == ByteSums::shorts && BITS == 8;

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
// Widening a 16-bit sum costs as much as its products, so it waits for the end of a run. With 8-bit
// weights the sum then covers eight inputs, and cannot overflow if the positive ones add up to 128
// at most, and the negative ones too. So each such eight have a step of their own, a multiple of
// the row's scale, and the widening multiplies by that at no cost.
//
// A prepared run is four words of int8, then a word with its two multiples. A group's runs are
// followed by the row's scale, and by their sum in units of that scale.
void prepare_runs(const Matrix& matrix, const float* row, uint32_t* prepared) {
  // The steps to try, by the sum that they aim at. Rounding adds up to 4, so the first always fits.
  constexpr float AIMS[] = {124, 127.4f, 121};
  constexpr float MOST_MULTIPLE = 8000;  // A group's eight sums must fit in 32 bits.
  auto sum_eights = [](Floats x) INLINED {
    x += _mm256_permute_ps(x, 0b10110001);
    return x + _mm256_permute2f128_ps(x, x, 1);
  };
  auto larger_sum = [&](Floats a, Floats b) INLINED {
    return (sum_eights(magnitude(a) + magnitude(b)) + magnitude(sum_eights(a + b))) / 2;
  };
  const float* end = row + matrix.inputs;
  Floats top = splat(1e-25f);
  for (const float* x = row; x < end; x += 16) {
    top = larger(larger_sum(load<Floats>(x), load<Floats>(x + 8)), top);
  }
  const float scale = maximum(top) / AIMS[2] / MOST_MULTIPLE;
  for (; row < end; prepared += 2) {
    Floats total{};
    for (int i = 0; i < matrix.group; i += 16, row += 16, prepared += RUN + 1) {
      const Floats x = load<Floats>(row) * (1 / scale), y = load<Floats>(row + 8) * (1 / scale);
      Floats a, b, multiple, least;
      UNROLLED for (float aim : AIMS) {
        const Floats step = rounded(larger_sum(x, y) * (1 / aim)) + 1, inverse = 1 / step;
        const Floats p = rounded(x * inverse), q = rounded(y * inverse);
        const Floats miss_p = madd(p, step, -x), miss_q = madd(q, step, -y);
        const Floats error = sum_eights(madd(miss_p, miss_p, miss_q * miss_q));
        if (aim == AIMS[0]) a = p, b = q, multiple = step, least = error;
        Ints wins = error < least;
        if (aim > AIMS[0]) wins &= larger_sum(p, q) <= 128;
        a = wins ? p : a, b = wins ? q : b;
        multiple = wins ? step : multiple, least = wins ? error : least;
      }
      total = madd(a + b, multiple, total);
      const __m256i shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
      const Words bytes = (Words)_mm256_packs_epi16(shorts, shorts);
      const Words multiples = (Words)_mm256_cvtps_epi32(multiple);
      prepared[0] = bytes[0], prepared[1] = bytes[4];
      prepared[2] = bytes[1], prepared[3] = bytes[5];
      prepared[RUN] = multiples[0] | multiples[2] << 16;
    }
    store(prepared, scale);
    store(prepared + 1, sum(total));
  }
}
#else
constexpr auto prepare_runs = prepare_groups<8, int8_t>;
#endif

// As sum_group, for int8 inputs in groups of 32 or 64.
template <int BITS, int ROWS, int VECTORS>
INLINE void sum_byte_group(const uint32_t*& line, size_t tile_words, int lines, Inputs<ROWS>& x,
                           Prefetcher& prefetch, Ints (&sums)[ROWS][VECTORS]) {
  constexpr int PARTS = 8 / BITS, WORDS = RUN * PARTS + HAS_MULTIPLES<BITS>;
  UNROLLED for (int run = 0; run < 2 * BITS / RUN; run++, line += RUN * TILE) {
    if (run * RUN == BITS && lines == BITS) break;
    Ints shorts[ROWS][VECTORS] = {};
    auto& partial = BYTE_SUMS == ByteSums::shorts ? shorts : sums;
    UNROLLED for (int j = 0; j < RUN * PARTS; j++) {
      if (j % PARTS == 0) prefetch();
      Ints weights[VECTORS];
      UNROLLED for (int v = 0; v < VECTORS; v++) {
        const Words word = load<Words>(line + j / PARTS * TILE + place_of(v, tile_words));
        pin(weights[v] = (Ints)(BITS == 8 ? word : word >> j % 2 * 4 & 0x0f0f0f0f));
      }
      UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          pin(partial[r][v] = madd_bytes(weights[v], x.word(r, run * WORDS + j), partial[r][v]));
        }
      }
    }
    UNROLLED for (int r = 0; r < (BYTE_SUMS == ByteSums::shorts ? ROWS : 0); r++) {
      const Ints multiples = BITS == 8 ? x.word(r, run * WORDS + RUN) : Ints{} + 0x10001;
      UNROLLED for (int v = 0; v < VECTORS; v++) {
        pin(sums[r][v] = madd_pairs(shorts[r][v], multiples, sums[r][v]));
      }
    }
  }
  x.skip(lines / RUN * WORDS);
}

// A narrow matrix takes little time anyway, and has few inputs for their errors to cancel over.
// In an 8-bit output matrix, the error would go straight into the logits and be their largest.
INLINE bool takes_bytes(const Matrix& matrix) {
  const bool gives_logits = matrix.outputs >= 32000 && matrix.outputs > 12 * matrix.inputs;
  return HAS_BYTE_SUMS && matrix.inputs >= 512 && matrix.group <= 64 &&
         (matrix.bits == 4 || (matrix.bits == 8 && !gives_logits));
}

}  // namespace
}  // namespace mtplx
