// Keyed Gumbel sampling, with noise only for tokens that could still win.
// The plain reference is the engine's MLX sampler.
#pragma once

#include "simd.h"

namespace mtplx {
namespace {

constexpr float MOST_NOISE = 16.7f;  // of a 23-bit uniform

INLINE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

int best_with_noise(const float* logits, int size, uint32_t key, float temperature, float top,
                    float floor) {
  int best = 0;
  float best_score = -2.9f;  // the top token scores more than this with the least noise
  for (int first = 0; first < size; first += LANES) {
    Floats scaled = (load_some(logits + first, size - first, -INF) - top) / temperature;
    if (!any_above(scaled, best_score - MOST_NOISE)) continue;
    for (int lane = 0; lane < smaller(LANES, size - first); lane++) {
      uint32_t bits = mix(mix(first + lane + 0x9e3779b9) ^ key);
      // Noise grows by ln(2) with each leading one, which rules out most tokens with no logarithm.
      float bound = (__builtin_clz(~bits | 0x100) + 1) * 0.6932f;
      if (scaled[lane] + bound <= best_score || logits[first + lane] < floor) continue;
      float uniform = ((bits >> 9) + 0.5f) * 0x1p-23f;
      float score = scaled[lane] - __builtin_logf(-__builtin_logf(uniform));
      if (score > best_score) best = first + lane, best_score = score;
    }
  }
  return best;
}

float mass_from(const float* logits, int size, float temperature, float top, float floor) {
  Floats total{};
  for (int i = 0; i < size; i += LANES) {
    Floats x = load_some(logits + i, size - i, -INF);
    total += x >= floor ? exponential((x - top) / temperature) : Floats{};
  }
  return sum(total);
}

int sample(const float* logits, int size, uint32_t key, const Sampling& sampling, float floor) {
  const float top = row_maximum(logits, size), temperature = sampling.temperature;
  if (temperature <= 0) {
    int first = 0;
    const float below = __builtin_nextafterf(top, -INF);
    while (first + LANES <= size && !any_above(load<Floats>(logits + first), below)) first += LANES;
    while (first < size && logits[first] != top) first++;
    return first < size ? first : 0;
  }
  float budget = INF;
  if (sampling.top_p < 1)
    budget = sampling.top_p * mass_from(logits, size, temperature, top, floor);
  if (sampling.min_p > 0) floor = larger(floor, top + temperature * __builtin_logf(sampling.min_p));
  // Top-p with no sort: the winner stands unless the tokens above it already fill the nucleus.
  // If they do, the nucleus lies among them, and the same noise picks again from those.
  while (true) {
    int best = best_with_noise(logits, size, key, temperature, top, floor);
    if (budget == INF || !(logits[best] < top && logits[best] >= floor)) return best;
    floor = __builtin_nextafterf(logits[best], INF);
    if (!(mass_from(logits, size, temperature, top, floor) >= budget)) return best;
  }
}

}  // namespace
}  // namespace mtplx
