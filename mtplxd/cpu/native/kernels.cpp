// The kernels that work row by row, and the table of all kernels, named by -DVARIANT.
#include "attention.h"
#include "matmul.h"
#include "sample.h"

namespace mtplx {
namespace {

FLATTENED void rms_norm(const float* row, const float* gain, int size, float eps, float* out) {
  Floats squares{};
  for_vectors(size, [&](int i, int count) {
    squares = madd(load_some(row + i, count), load_some(row + i, count), squares);
  });
  const float inverse = 1 / __builtin_sqrtf(sum(squares) / size + eps);
  for_vectors(size, [&](int i, int count) {
    Floats x = load_some(row + i, count) * inverse;
    store_some(out + i, gain ? x * load_some(gain + i, count) : x, count);
  });
}

FLATTENED void activate(Activation kind, const float* input, const float* factor, int size,
                        float* out) {
  for_vectors(size, [&](int i, int count) {
    Floats x = load_some(input + i, count);
    // GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
    Floats gate = kind == Activation::gelu ? 1.59576912f * (x + 0.044715f * x * x * x) : x;
    Floats y = (kind == Activation::sigmoid ? splat(1) : x) / (1 + exponential(-gate));
    store_some(out + i, factor ? y * load_some(factor + i, count) : y, count);
  });
}

FLATTENED void multiply_add(const float* x, const float* factor, int size, bool accumulate,
                            float* out) {
  for_vectors(size, [&](int i, int count) {
    const Floats before = accumulate ? load_some(out + i, count) : Floats{};
    store_some(out + i, madd(load_some(x + i, count), load_some(factor + i, count), before), count);
  });
}

float softmax(const float* row, int size, float* out) {
  const float top = row_maximum(row, size);
  Floats totals{};
  for (int i = 0; i < size; i += LANES) {
    Floats weight = exponential(load_some(row + i, size - i, -INF) - top);
    store_some(out + i, weight, size - i);
    totals += weight;
  }
  const float total = sum(totals), inverse = 1 / total;
  for (int i = 0; i < size; i++) out[i] *= inverse;
  return top + __builtin_logf(total);
}

// Several rows at once, so that their chains of sums overlap.
template <int ROWS>
INLINE void delta_rows(const float* state, const float* query, const float* key,
                       const float* values, float decay, float beta, int size, float* new_state,
                       float* out) {
  Floats recalled[ROWS] = {}, corrections[ROWS], read[ROWS] = {};
  for_vectors(size, [&](int i, int count) {
    UNROLLED for (int r = 0; r < ROWS; r++) {
      recalled[r] =
          madd(load_some(state + r * size + i, count), load_some(key + i, count), recalled[r]);
    }
  });
  UNROLLED for (int r = 0; r < ROWS; r++) {
    corrections[r] = splat((values[r] - decay * sum(recalled[r])) * beta);
  }
  for_vectors(size, [&](int i, int count) {
    const Floats k = load_some(key + i, count), q = load_some(query + i, count);
    UNROLLED for (int r = 0; r < ROWS; r++) {
      __builtin_prefetch(state + (r + 2 * ROWS) * size + i);
      Floats x = madd(k, corrections[r], load_some(state + r * size + i, count) * decay);
      store_some(new_state + r * size + i, x, count);
      read[r] = madd(x, q, read[r]);
    }
  });
  UNROLLED for (int r = 0; r < ROWS; r++) out[r] = sum(read[r]);
}

FLATTENED void delta_step(const float* state, const float* query, const float* key,
                          const float* values, float decay, float beta, int rows, int size,
                          float* new_state, float* out) {
  for (int r = 0; r < rows; r += 4) {
    with_constant<4>(smaller(4, rows - r), [&]<int ROWS>() {
      delta_rows<ROWS>(state + r * size, query, key, values + r, decay, beta, size,
                       new_state + r * size, out + r);
    });
  }
}

}  // namespace

#define QUOTE(name) #name
#define NAME(name) QUOTE(name)
const Kernels VARIANT = {NAME(VARIANT), MAX_QUERIES, prepare,      multiply, quantize,
                         rms_norm,      activate,    multiply_add, softmax,  to_half,
                         to_int8,       attend,      delta_step,   sample};

}  // namespace mtplx
