// Keyed Gumbel sampling, with noise only for tokens that could still win.
// The plain reference is the engine's MLX sampler.
#pragma once

#include "simd.h"

namespace mtplx {
namespace {

constexpr float MOST_NOISE = 16.7f;  // of a 23-bit uniform

INLINE Words mix(Words x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

// The best score so far, and the bar that a token must pass to be the winner or the runner-up.
struct Race {
  int winner = 0;
  float best, bar;

  INLINE void enter(int token, float score) {
    if (!(score > best)) return void(bar = larger(score, bar));
    bar = larger(best, score - MOST_MARGIN), best = score, winner = token;
  }
  INLINE Pick result() const { return {winner, best > bar ? best - bar : 0}; }
};

Pick best_plainly(const float* logits, int size) {
  Race race{0, -INF, -INF};
  for (int first = 0; first < size; first += LANES) {
    if (!any_above(load_some(logits + first, size - first, -INF), race.bar)) continue;
    for (int i = first; i < smaller(first + LANES, size); i++) race.enter(i, logits[i]);
  }
  return race.result();
}

Pick best_with_noise(const float* logits, int size, const Sampling& sampling, float top,
                     float floor) {
  // The top token scores more than this with the least noise.
  Race race{0, -2.9f - MOST_MARGIN, -2.9f - MOST_MARGIN};
  Words lanes;
  for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane + 0x9e3779b9;
  for (int first = 0; first < size; first += LANES) {
    const Floats x = load_some(logits + first, size - first, -INF);
    const Floats scaled = x >= floor ? (x - top) / sampling.temperature : splat(-INF);
    if (!any_above(scaled, race.bar - MOST_NOISE)) continue;
    const Words bits = mix(mix(lanes + first) ^ sampling.key);
    // The noise is at most -ln(1 - u), and a float's bits are at most its binary logarithm. That
    // rules out nearly all tokens with no logarithm taken.
    const Floats rest = __builtin_convertvector((Ints)(~bits >> 9), Floats) + 0.5f;
    const Floats bound =
        scaled + (150.02f - __builtin_convertvector((Ints)rest, Floats) * 0x1p-23f) * 0.6932f;
    if (!any_above(bound, race.bar)) continue;
    for (int lane = 0; lane < LANES; lane++) {
      if (!(bound[lane] > race.bar)) continue;
      const float uniform = ((bits[lane] >> 9) + 0.5f) * 0x1p-23f;
      race.enter(first + lane, scaled[lane] - __builtin_logf(-__builtin_logf(uniform)));
    }
  }
  return race.result();
}

float mass_from(const float* logits, int size, float temperature, float top, float floor) {
  Floats total{};
  for (int i = 0; i < size; i += LANES) {
    Floats x = load_some(logits + i, size - i, -INF);
    total += x >= floor ? exponential((x - top) / temperature) : Floats{};
  }
  return sum(total);
}

Pick sample(const float* logits, int size, const Sampling& sampling, float floor) {
  if (sampling.temperature <= 0) return best_plainly(logits, size);
  const float top = row_maximum(logits, size), temperature = sampling.temperature;
  float budget = INF;
  if (sampling.top_p < 1)
    budget = sampling.top_p * mass_from(logits, size, temperature, top, floor);
  if (sampling.min_p > 0) floor = larger(floor, top + temperature * __builtin_logf(sampling.min_p));
  // Top-p with no sort: the winner stands unless the tokens above it already fill the nucleus.
  // If they do, the nucleus lies among them, and the same noise picks again from those.
  while (true) {
    const Pick pick = best_with_noise(logits, size, sampling, top, floor);
    const float logit = logits[pick.token];
    if (budget == INF || !(logit < top && logit >= floor)) return pick;
    floor = __builtin_nextafterf(logit, INF);
    if (!(mass_from(logits, size, temperature, top, floor) >= budget)) return pick;
  }
}

}  // namespace
}  // namespace mtplx
