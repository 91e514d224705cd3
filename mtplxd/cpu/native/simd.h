// Vectors of the widest kind that this translation unit is compiled for.
//
// Kernels use no standard templates: the linker keeps one copy of each, and might keep the one
// with instructions that this processor lacks.
#pragma once

#include "kernels.h"

#ifdef WITH_SIMDE
#include "emulated.h"
#elif defined(__AVX2__)
#include <immintrin.h>
#elif defined(WITH_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for a lambda
#define FLATTENED __attribute__((flatten))      // inlines the lambdas too
#define UNROLLED _Pragma("GCC unroll 16")

namespace mtplx {
namespace {

// The rows whose sums fit in the registers: of floats, and of integers.
#if defined(__AVX512VNNI__)
constexpr int LANES = 16, MAX_ROWS = 8, MAX_INTEGER_ROWS = 8;
#elif defined(__AVXVNNI__)
constexpr int LANES = 8, MAX_ROWS = 6, MAX_INTEGER_ROWS = 6;
#elif defined(__AVX2__)
constexpr int LANES = 8, MAX_ROWS = 6, MAX_INTEGER_ROWS = 4;
#elif defined(WITH_NEON)
constexpr int LANES = 4, MAX_ROWS = 5, MAX_INTEGER_ROWS = 5;
#else
constexpr int LANES = 4, MAX_ROWS = 3, MAX_INTEGER_ROWS = 3;
#endif
constexpr int MAX_QUERIES = MAX_ROWS;
constexpr int PER_TILE = TILE / LANES;
// Where a tile is one vector, two go side by side, so that each broadcast serves two products.
constexpr int WIDE = PER_TILE == 1 ? 2 : 1, MAX_WIDE_ROWS = 6;
constexpr float INF = __builtin_inff();

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef int8_t Int8s __attribute__((vector_size(LANES)));

template <class T>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class T>
INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

INLINE Floats splat(float x) { return x - Floats{}; }

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// Where a vector lies among those of tiles side by side, which are `stride` apart.
INLINE size_t place_of(int vector, size_t stride) {
  return vector / PER_TILE * stride + vector % PER_TILE * LANES;
}

// In two steps, since GCC would otherwise take the lanes to bytes one by one.
template <class Narrow>
INLINE Narrow low_bits(Ints x) {
  return __builtin_convertvector(__builtin_convertvector(x, Halves), Narrow);
}

// Has x computed by here. Compilers would reorder long integer sums, and run out of registers.
template <class Vector>
INLINE void pin(Vector& x) {
#if defined(__AVX2__) && !defined(WITH_SIMDE)
  asm volatile("" : "+v"(x));
#endif
}

// A row's last, partial vector goes through the same arithmetic as the whole ones.
INLINE Floats load_some(const float* from, int count, float padding = 0) {
  if (count >= LANES) return load<Floats>(from);
  Floats x = splat(padding);
  for (int i = 0; i < count; i++) x[i] = from[i];
  return x;
}

INLINE void store_some(float* to, Floats x, int count) {
  if (count >= LANES) return store(to, x);
  for (int i = 0; i < count; i++) to[i] = x[i];
}

// Calls body(start, count) along a row. In all but the last call, count is a constant.
template <class Body>
INLINE void for_vectors(int size, Body body) {
  int start = 0;
  for (; start + LANES <= size; start += LANES) body(start, LANES);
  if (start < size) body(start, size - start);
}

// Folds the lanes by halves. Were they taken apart in memory, a caller's loop would keep x there.
template <int HALF = LANES / 2, class Fold>
INLINE float reduce(Floats x, Fold fold) {
  Floats other{};
  UNROLLED for (int i = 0; i < LANES; i++) other[i] = x[i ^ HALF];
  if constexpr (HALF > 1) return reduce<HALF / 2>(fold(x, other), fold);
  return fold(x, other)[0];
}

INLINE float sum(Floats x) {
  return reduce(x, [](Floats a, Floats b) INLINED { return a + b; });
}

INLINE float maximum(Floats x) {
  return reduce(x, [](Floats a, Floats b) INLINED { return larger(a, b); });
}

// madd is a * b + c. madd_pairs does the same for each lane's two int16 halves, and adds both.
#if defined(__AVX512VNNI__)
INLINE Floats madd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Ints madd_pairs(Ints a, Ints b, Ints c) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)c, (__m512i)a, (__m512i)b);
}
INLINE bool any_above(Floats x, float bar) { return _mm512_cmp_ps_mask(x, splat(bar), _CMP_GT_OQ); }
INLINE Floats widen(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Halves narrow(Floats x) { return (Halves)_mm512_cvtps_ph(x, 0); }
INLINE Ints load_int8(const int8_t* from) {
  return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from));
}
#elif defined(__AVX2__)
INLINE Floats madd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints madd_pairs(Ints a, Ints b, Ints c) {
#ifdef __AVXVNNI__
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)c, (__m256i)a, (__m256i)b);
#else
  return c + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
}
INLINE bool any_above(Floats x, float bar) { return _mm256_movemask_ps((Floats)(x > bar)); }
INLINE Floats widen(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Halves narrow(Floats x) { return (Halves)_mm256_cvtps_ph(x, 0); }
INLINE Ints load_int8(const int8_t* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
}
#elif defined(WITH_NEON)
INLINE Floats madd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// `b` holds the same pair in every lane.
INLINE Ints madd_pairs(Ints a, Ints b, Ints c) {
  const int16x4_t pair = vget_low_s16((int16x8_t)b);
  return vmlal_lane_s16(vmlal_lane_s16(c, vmovn_s32(a), pair, 0), vshrn_n_s32(a, 16), pair, 1);
}
INLINE bool any_above(Floats x, float bar) { return vmaxvq_u32(vcgtq_f32(x, splat(bar))); }
INLINE Floats widen(Halves x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE Halves narrow(Floats x) { return (Halves)vcvt_f16_f32(x); }
INLINE Ints load_int8(const int8_t* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}
#else
INLINE Floats madd(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Ints madd_pairs(Ints a, Ints b, Ints c) {
  return c + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}
INLINE bool any_above(Floats x, float bar) { return maximum(x) > bar; }
// Multiplying by 2^112 moves between the exponent biases of float16 and float32.
INLINE Floats widen(Halves x) {
  Words bits = __builtin_convertvector(x, Words);
  return (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}
INLINE Halves narrow(Floats x) {
  Words bits = (Words)(x * 0x1p-112f);
  return __builtin_convertvector((bits >> 16 & 0x8000) | ((bits & 0x7fffffff) + 0x1000) >> 13,
                                 Halves);
}
INLINE Ints load_int8(const int8_t* from) {
  return __builtin_convertvector(load<Int8s>(from), Ints);
}
#endif

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the sum.
constexpr float ROUNDER = 0x1.8p23f;
INLINE Floats rounded(Floats x) { return (x + ROUNDER) - ROUNDER; }

// e^x = 2^n * e^r with |r| <= ln(2) / 2, and the Taylor series of e^r. Exactly 0 below -87.
INLINE Floats exponential(Floats x) {
  Floats bounded = smaller(larger(x, splat(-87)), splat(88));
  Floats n = rounded(bounded * 1.44269504f);
  Floats r = madd(n, splat(-1.42860677e-6f), madd(n, splat(-0.693145752f), bounded));
  Floats series = splat(1.f / 720);
  constexpr float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  UNROLLED for (float term : terms) series = madd(series, r, splat(term));
  Floats power = (Floats)((__builtin_convertvector(n, Ints) + 127) << 23);
  return x < -87 ? Floats{} : series * power;
}

INLINE float row_maximum(const float* row, int size) {
  Floats top = splat(-INF);
  for (int i = 0; i < size; i += LANES) top = larger(load_some(row + i, size - i, -INF), top);
  return maximum(top);
}

// Calls body.operator()<count>(), so that loops over `count` unroll into registers.
template <int MOST, class Body>
INLINE void with_constant(int count, Body body) {
  if (count == MOST) return body.template operator()<MOST>();
  if constexpr (MOST > 1) with_constant<MOST - 1>(count, body);
}

}  // namespace
}  // namespace mtplx
