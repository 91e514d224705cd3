// Stands in for immintrin.h, so that the kernels for VNNI run on any processor. See .ci/emulated.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// Only now, or SIMDe would use the real instructions.
#define __AVX2__ 1
#ifdef EMULATE_AVXVNNI
#define __AVXVNNI__ 1
#else
#define __AVX512VNNI__ 1
#endif

// What some versions of SIMDe lack, from what they have.
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm512_cvtepi8_epi32(x) by_halves<__m512i, int64_t>(x, [](int64_t half) { \
  return simde_mm256_cvtepi8_epi32(simde_mm_cvtsi64_si128(half));                 \
})
#define _mm512_cvtph_ps(x) \
  by_halves<__m512, __m128i>(x, [](__m128i half) { return simde_mm256_cvtph_ps(half); })
#define _mm512_cvtps_ph(x, mode) \
  by_halves<__m256i, __m256>(x, [](__m256 half) { return simde_mm256_cvtps_ph(half, mode); })

template <class Result, class Half, class Whole, class Convert>
Result by_halves(Whole x, Convert convert) {
  Half halves[2];
  __builtin_memcpy(halves, &x, sizeof halves);
  const decltype(convert(halves[0])) results[] = {convert(halves[0]), convert(halves[1])};
  return __builtin_bit_cast(Result, results);
}
