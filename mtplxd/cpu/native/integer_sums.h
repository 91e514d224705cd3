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
    asm("" : "+r"(next += step));
  }
};

// Where a pass is in each of its rows of prepared inputs.
template <int ROWS>
struct Inputs {
  const uint32_t* rows[ROWS];
  INLINE Ints word(int row, int index) const { return Ints{} + int32_t(rows[row][index]); }
  INLINE void skip(int words) {
    // Left to itself, GCC keeps an offset for each row and word, and most of them on the stack.
    UNROLLED for (int r = 0; r < ROWS; r++) asm("" : "+r"(rows[r] += words));
  }
};

// Beside quantized weights, a prepared group is its inputs as integers, then their scale, then the
// scale times their sum. They are in the order in which shifts and masks take a word's weights.
template <int BITS, class Level>
void prepare_groups(const Matrix& matrix, const float* row, uint32_t* prepared) {
  constexpr int WIDTH = 8 * sizeof(Level), PARTS = WIDTH / BITS, PER_WORD = 32 / WIDTH;
  typedef Level Levels __attribute__((vector_size(sizeof(Level) * LANES)));
  const int size = matrix.group, words = size / PER_WORD;
  for (const float* end = row + matrix.inputs; row < end; row += size, prepared += words + 2) {
    Floats top{}, total{};
    for (int i = 0; i < size; i += LANES) top = larger(magnitude(load<Floats>(row + i)), top);
    const float scale = larger(maximum(top), 1e-30f) / ((1 << (WIDTH - 1)) - 1);
    const float inverse = 1 / scale;
    Level unordered[128];
    Level* levels = PARTS == 1 ? (Level*)prepared : unordered;
    for (int i = 0; i < size; i += LANES) {
      const Floats level = load<Floats>(row + i) * inverse + ROUNDER;
      total += level - ROUNDER;
      store(levels + i, low_bits<Levels>((Ints)level));
    }
    for (int i = 0; PARTS > 1 && i < size; i += 32 / BITS) {
      UNROLLED for (int j = 0; j < 32 / BITS; j++) {
        ((Level*)prepared)[i + j % PARTS * PER_WORD + j / PARTS] = levels[i + j];
      }
    }
    store(prepared + words, scale);
    store(prepared + words + 1, scale * sum(total));
  }
}

// Adds the exact sums of one group of int16 inputs. Leaves `line` and `x` at the group's scales.
template <int BITS, int ROWS>
INLINE void sum_group(const uint32_t*& line, int lines, Inputs<ROWS>& x,
                      Prefetcher& prefetch, Ints (&sums)[ROWS][PER_TILE]) {
  constexpr int PAIRS = 16 / BITS;
  for (int i = 0; i < lines; i++, line += TILE, x.skip(PAIRS)) {
    prefetch();
    UNROLLED for (int j = 0; j < PAIRS; j++) {
      Ints weights[PER_TILE];
      UNROLLED for (int v = 0; v < PER_TILE; v++) {
        weights[v] = (Ints)(load<Shorts>(line + v * LANES) >> j * BITS & uint16_t((1 << BITS) - 1));
      }
      UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < PER_TILE; v++) {
          pin(sums[r][v] = madd_pairs(weights[v], x.word(r, j), sums[r][v]));
        }
      }
    }
  }
}

}  // namespace
}  // namespace mtplx
