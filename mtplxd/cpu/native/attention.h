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

template <class Stored>
INLINE const Stored* in_page(const Attention& job, size_t offset, int position) {
  return (const Stored*)(job.pages[position / PAGE] + offset) + position % PAGE * job.key_size;
}

template <int COUNT, class Stored>
INLINE void score_tiles(const Attention& job, int length, size_t stride) {
  for (int first = 0; first < length; first += TILE) {
    Floats scores[COUNT][PER_TILE];
    UNROLLED for (int q = 0; q < COUNT; q++) {
      UNROLLED for (int v = 0; v < PER_TILE; v++) scores[q][v] = Floats{};
    }
    const Stored* keys = in_page<Stored>(job, job.key_offset, first);
    // The processor foresees neither the jump to the next page nor the order of the values.
    const Stored* later =
        in_page<Stored>(job, job.key_offset, smaller(first + 2 * TILE, length - 1) / TILE * TILE);
    const Stored* values = in_page<Stored>(job, job.value_offset, first);
    for (int channel = 0; channel < job.key_size; channel++, keys += TILE) {
      __builtin_prefetch(later + channel * TILE);
      __builtin_prefetch(values + channel * TILE, 0, 2);
      Floats key[PER_TILE];
      UNROLLED for (int v = 0; v < PER_TILE; v++) key[v] = load_cached(keys + v * LANES);
      UNROLLED for (int q = 0; q < COUNT; q++) {
        Floats query = splat(job.queries[q][channel]);
        UNROLLED for (int v = 0; v < PER_TILE; v++) {
          scores[q][v] = madd(key[v], query, scores[q][v]);
        }
      }
    }
    UNROLLED for (int q = 0; q < COUNT; q++) {
      UNROLLED for (int v = 0; v < PER_TILE; v++) {
        store(job.scores + q * stride + first + v * LANES, scores[q][v] * job.scale);
      }
    }
  }
}

template <int COUNT>
INLINE void score_rows(const Attention& job, int length, size_t stride) {
  for (int position = 0; position < length; position++) {
    const float* key = job.keys + position * job.key_stride;
    Floats scores[COUNT];
    UNROLLED for (int q = 0; q < COUNT; q++) scores[q] = Floats{};
    for (int i = 0; i < job.key_size; i += LANES) {
      UNROLLED for (int q = 0; q < COUNT; q++) {
        scores[q] = madd(load<Floats>(key + i), load<Floats>(job.queries[q] + i), scores[q]);
      }
    }
    UNROLLED for (int q = 0; q < COUNT; q++) {
      job.scores[q * stride + position] = sum(scores[q]) * job.scale;
    }
  }
}

// Leaves e^(score - max) in place, and returns the sum.
float exponentiate(float* scores, int hidden, int visible, int padded) {
  for (int i = 0; i < hidden; i++) scores[i] = -INF;
  for (int i = visible; i < padded; i++) scores[i] = -INF;
  float top = row_maximum(scores, padded);
  Floats total{};
  for (int i = 0; i < padded; i += LANES) {
    Floats weight = exponential(load<Floats>(scores + i) - top);
    store(scores + i, weight);
    total += weight;
  }
  return sum(total);
}

template <int COUNT, class Stored>
INLINE void mix_values(const Attention& job, int length, size_t stride) {
  // A page's values stay in the first-level cache.
  for (int first = 0; first < length; first += PAGE) {
    const Stored* values = job.layout == Attention::rows
                               ? (const Stored*)job.values + first * job.value_stride
                               : in_page<Stored>(job, job.value_offset, first);
    for (int channel = 0; channel < job.value_size; channel += TILE) {
      Floats mixed[COUNT][PER_TILE];
      UNROLLED for (int q = 0; q < COUNT; q++) {
        UNROLLED for (int v = 0; v < PER_TILE; v++) {
          mixed[q][v] = first ? load<Floats>(job.outputs[q] + channel + v * LANES) : Floats{};
        }
      }
      for (int position = first; position < smaller(first + PAGE, length); position++) {
        const Stored* from = values + (position - first) * job.value_stride + channel;
        Floats value[PER_TILE];
        UNROLLED for (int v = 0; v < PER_TILE; v++) value[v] = load_cached(from + v * LANES);
        UNROLLED for (int q = 0; q < COUNT; q++) {
          Floats weight = splat(job.scores[q * stride + position]);
          UNROLLED for (int v = 0; v < PER_TILE; v++) {
            mixed[q][v] = madd(value[v], weight, mixed[q][v]);
          }
        }
      }
      UNROLLED for (int q = 0; q < COUNT; q++) {
        UNROLLED for (int v = 0; v < PER_TILE; v++) {
          store(job.outputs[q] + channel + v * LANES, mixed[q][v]);
        }
      }
    }
  }
}

template <int COUNT, class Stored>
__attribute__((noinline)) void attend_queries(const Attention job) {
  int length = 0;
  for (int q = 0; q < COUNT; q++) length = larger(length, job.visible[q]);
  const int padded = (length + TILE - 1) / TILE * TILE;
  if (job.layout == Attention::rows) {
    score_rows<COUNT>(job, length, padded);
  } else {
    score_tiles<COUNT, Stored>(job, length, padded);
  }
  float totals[COUNT];
  for (int q = 0; q < COUNT; q++) {
    totals[q] =
        exponentiate(job.scores + size_t(q) * padded, job.hidden[q], job.visible[q], padded);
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
    if (job.layout == Attention::paged_half) return attend_queries<COUNT, uint16_t>(job);
    attend_queries<COUNT, float>(job);
  });
}

void to_half(const float* x, int size, uint16_t* out) {
  for (int i = 0; i < size; i += LANES) {
    store(out + i, narrow(smaller(larger(load<Floats>(x + i), splat(-65504)), splat(65504))));
  }
}

}  // namespace
}  // namespace mtplx
