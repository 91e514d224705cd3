// Attention for a few queries that share keys and values.
//
// Positions are summed in order, and one that a query cannot see weighs exactly 0, so a query's
// result is the same whichever queries it is grouped with, and wherever its window's keys start,
// as long as that is at a multiple of TILE.
#pragma once

#include "simd.h"

namespace mtplx {
namespace {

INLINE Floats load_cached(const float* from) { return load<Floats>(from); }
INLINE Floats load_cached(const uint16_t* from) { return widen(load<Halves>(from)); }
INLINE Floats load_cached(const int8_t* from) {
  return __builtin_convertvector(load_int8(from), Floats);
}

template <class Stored>
constexpr bool HAS_SCALES = sizeof(Stored) == 1;

INLINE float load_scale(const Scale* from) {
  return __builtin_bit_cast(float, uint32_t(*from) << 16);
}
INLINE Floats load_scales(const Scale* from) {
  return (Floats)(__builtin_convertvector(load<Halves>(from), Words) << 16);
}

template <class Stored>
INLINE const Stored* in_page(const Attention& job, size_t offset, int position) {
  return (const Stored*)(job.pages[position / PAGE] + offset) + position % PAGE * job.key_size;
}

INLINE const Scale* scales_in_page(const Attention& job, size_t offset, int position, int channel) {
  const char* scales = job.pages[position / PAGE] + offset + PAGE * job.key_size;
  return (const Scale*)scales + channel / SCALED * PAGE + position % PAGE;
}

// Calls body.operator()<tiles>(start) along `size`, which is a multiple of TILE.
template <class Body>
INLINE void for_tiles(int size, Body body) {
  int start = 0;
  for (; start + WIDE * TILE <= size; start += WIDE * TILE) body.template operator()<WIDE>(start);
  if (WIDE > 1 && start < size) body.template operator()<1>(start);
}

// The scores of TILES tiles of one page, from the position `first` on.
template <int COUNT, class Stored, int TILES>
INLINE void score_tiles(const Attention& job, int first, int length, size_t stride) {
  constexpr int VECTORS = TILES * PER_TILE, STEP = HAS_SCALES<Stored> ? 4 : 1;  // to a prefetch
  const int group = HAS_SCALES<Stored> ? SCALED : job.key_size, tile_size = job.key_size * TILE;
  const Stored* keys = in_page<Stored>(job, job.key_offset, first);
  // The processor foresees neither the jump to the next page nor the order of the values.
  int ahead = smaller(first + (HAS_SCALES<Stored> ? 4 : 2) * TILE, length - 1);
  ahead -= ahead % (TILES * TILE);
  const Stored* later = in_page<Stored>(job, job.key_offset, ahead);
  const Stored* values = in_page<Stored>(job, job.value_offset, first);
  for (int start = 0; start < job.key_size; start += group) {
    Floats scores[COUNT][VECTORS];
    UNROLLED for (int q = 0; q < COUNT; q++) {
      UNROLLED for (int v = 0; v < VECTORS; v++) scores[q][v] = Floats{};
    }
    for (int channel = start; channel < smaller(start + group, job.key_size); channel += STEP) {
      UNROLLED for (int at = 0; at < TILES * TILE * STEP; at += 64 / sizeof(Stored)) {
        __builtin_prefetch(later + channel * TILES * TILE + at);
        __builtin_prefetch(values + channel * TILES * TILE + at, 0, 2);
      }
      UNROLLED for (int i = 0; i < STEP; i++, keys += TILE) {
        Floats key[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          key[v] = load_cached(keys + place_of(v, tile_size));
        }
        UNROLLED for (int q = 0; q < COUNT; q++) {
          Floats query = splat(job.queries[q][channel + i]);
          UNROLLED for (int v = 0; v < VECTORS; v++) {
            scores[q][v] = madd(key[v], query, scores[q][v]);
          }
        }
      }
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      Floats scale = splat(job.scale);
      if constexpr (HAS_SCALES<Stored>) {
        __builtin_prefetch(scales_in_page(job, job.key_offset, ahead, start));
        __builtin_prefetch(scales_in_page(job, job.value_offset, first, start), 0, 2);
        scale *= load_scales(scales_in_page(job, job.key_offset, first, start) + v * LANES);
      }
      UNROLLED for (int q = 0; q < COUNT; q++) {
        float* to = job.scores + q * stride + first + v * LANES;
        store(to, start ? madd(scores[q][v], scale, load<Floats>(to)) : scores[q][v] * scale);
      }
    }
  }
}

template <int COUNT, class Stored>
INLINE void score_rows(const Attention& job, int length, size_t stride) {
  for (int position = 0; position < length; position++) {
    const Stored* keys = (const Stored*)job.keys.channels + position * job.keys.stride;
    Floats scores[COUNT];
    UNROLLED for (int q = 0; q < COUNT; q++) scores[q] = Floats{};
    for (int i = 0; i < job.key_size; i += TILE) {
      UNROLLED for (int v = 0; v < TILE; v += LANES) {
        Floats key = load_cached(keys + i + v);
        if constexpr (HAS_SCALES<Stored>) {
          key *= load_scale(job.keys.scales + position * job.keys.scale_stride + i / SCALED);
        }
        UNROLLED for (int q = 0; q < COUNT; q++) {
          scores[q] = madd(key, load<Floats>(job.queries[q] + i + v), scores[q]);
        }
      }
    }
    UNROLLED for (int q = 0; q < COUNT; q++) {
      job.scores[q * stride + position] = sum(scores[q]) * job.scale;
    }
  }
}

// Leaves e^(score - max) in place, and returns the sum.
float exponentiate(float* scores, int hidden, int visible, int padded, const float* sink) {
  for (int i = 0; i < hidden; i++) scores[i] = -INF;
  for (int i = visible; i < padded; i++) scores[i] = -INF;
  const float top = larger(row_maximum(scores, padded), sink ? *sink : -INF);
  Floats total{};
  for (int i = 0; i < padded; i += LANES) {
    Floats weight = exponential(load<Floats>(scores + i) - top);
    store(scores + i, weight);
    total += weight;
  }
  return sum(total) + (sink ? exponential(splat(*sink - top))[0] : 0);
}

// The weights of a page's positions, times their values' scales for this channel.
template <int COUNT>
INLINE void scale_weights(const Attention& job, int first, int count, int channel, size_t stride,
                          float* out) {
  Scale gathered[PAGE];
  const Scale* scales =
      job.pages ? scales_in_page(job, job.value_offset, first, channel) : gathered;
  for (int i = 0; !job.pages && i < PAGE; i++) {
    const size_t row = (first + i) * job.values.scale_stride;
    gathered[i] = i < count ? job.values.scales[row + channel / SCALED] : 0;
  }
  for (int i = 0; i < count; i += LANES) {
    UNROLLED for (int q = 0; q < COUNT; q++) {
      store(out + q * PAGE + i,
            load<Floats>(job.scores + q * stride + first + i) * load_scales(scales + i));
    }
  }
}

template <int COUNT, class Stored>
INLINE void mix_values(const Attention& job, int length, size_t stride) {
  const size_t value_stride = job.pages ? job.value_size : job.values.stride;
  const size_t weight_stride = HAS_SCALES<Stored> ? PAGE : stride;
  float scaled[COUNT * PAGE];
  // A page's values stay in the first-level cache.
  for (int first = 0; first < length; first += PAGE) {
    const Stored* values = job.pages ? in_page<Stored>(job, job.value_offset, first)
                                     : (const Stored*)job.values.channels + first * value_stride;
    const float* weights = HAS_SCALES<Stored> ? scaled : job.scores + first;
    const int count = smaller(PAGE, length - first);
    for_tiles(job.value_size, [&]<int TILES>(int channel) INLINED {
      constexpr int VECTORS = TILES * PER_TILE;
      if (HAS_SCALES<Stored> && channel % SCALED == 0) {
        scale_weights<COUNT>(job, first, count, channel, stride, scaled);
      }
      Floats mixed[COUNT][VECTORS];
      UNROLLED for (int q = 0; q < COUNT; q++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          mixed[q][v] = first ? load<Floats>(job.outputs[q] + channel + v * LANES) : Floats{};
        }
      }
      for (int place = 0; place < count; place++) {
        const Stored* from = values + place * value_stride + channel;
        Floats value[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) value[v] = load_cached(from + v * LANES);
        UNROLLED for (int q = 0; q < COUNT; q++) {
          Floats weight = splat(weights[q * weight_stride + place]);
          UNROLLED for (int v = 0; v < VECTORS; v++) {
            mixed[q][v] = madd(value[v], weight, mixed[q][v]);
          }
        }
      }
      UNROLLED for (int q = 0; q < COUNT; q++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          store(job.outputs[q] + channel + v * LANES, mixed[q][v]);
        }
      }
    });
  }
}

template <int COUNT, class Stored>
__attribute__((noinline)) void attend_queries(const Attention job) {
  int length = 0;
  for (int q = 0; q < COUNT; q++) length = larger(length, job.visible[q]);
  const int padded = (length + TILE - 1) / TILE * TILE;
  if (job.pages) {
    for_tiles(padded, [&]<int TILES>(int first) INLINED {
      score_tiles<COUNT, Stored, TILES>(job, first, length, padded);
    });
  } else {
    score_rows<COUNT, Stored>(job, length, padded);
  }
  float totals[COUNT];
  for (int q = 0; q < COUNT; q++) {
    totals[q] = exponentiate(job.scores + size_t(q) * padded, job.hidden[q], job.visible[q], padded,
                             job.sinks[q]);
  }
  mix_values<COUNT, Stored>(job, length, padded);
  for (int q = 0; q < COUNT; q++) {
    for (int i = 0; i < job.value_size; i += LANES) {
      store(job.outputs[q] + i, load<Floats>(job.outputs[q] + i) * (1 / totals[q]));
    }
  }
}

void attend(const Attention& job) {
  with_constant<MAX_QUERIES>(job.count, [&]<int COUNT>() {
    if (job.precision == Precision::int8) return attend_queries<COUNT, int8_t>(job);
    if (job.precision == Precision::float16) return attend_queries<COUNT, uint16_t>(job);
    attend_queries<COUNT, float>(job);
  });
}

void to_half(const float* x, int size, uint16_t* out) {
  for (int i = 0; i < size; i += LANES) {
    store(out + i, narrow(smaller(larger(load<Floats>(x + i), splat(-65504)), splat(65504))));
  }
}

void to_int8(const float* x, int size, int8_t* out, Scale* scales) {
  for (int start = 0; start < size; start += SCALED, scales++) {
    const int end = smaller(start + SCALED, size);
    Floats tops = splat(1e-30f);
    for (int i = start; i < end; i += LANES) {
      tops = larger(larger(load<Floats>(x + i), -load<Floats>(x + i)), tops);
    }
    // Rounded up, so that no channel passes 127.
    *scales = (__builtin_bit_cast(uint32_t, maximum(tops) / 127) + 0xffff) >> 16;
    const float inverse = 1 / load_scale(scales);
    for (int i = start; i < end; i += LANES) {
      store(out + i, low_bits<Int8s>((Ints)(load<Floats>(x + i) * inverse + ROUNDER)));
    }
  }
}

}  // namespace
}  // namespace mtplx
