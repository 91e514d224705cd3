// The kernels that work row by row, and the table of all kernels, named by -DVARIANT.
#include "attention.h"
#include "matmul.h"
#include "sample.h"

namespace mtplx {
namespace {

void rms_norm(const float* row, const float* gain, int size, float eps, float* out) {
  const float inverse = 1 / __builtin_sqrtf(dot(row, row, size) / size + eps);
  for (int i = 0; i < size; i += LANES) {
    Floats x = load_some(row + i, size - i) * inverse;
    store_some(out + i, gain ? x * load_some(gain + i, size - i) : x, size - i);
  }
}

void activate(Activation kind, const float* input, const float* factor, int size, float* out) {
  for (int i = 0; i < size; i += LANES) {
    Floats x = load_some(input + i, size - i);
    // GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
    Floats gate = kind == Activation::gelu ? 1.59576912f * (x + 0.044715f * x * x * x) : x;
    Floats y = (kind == Activation::sigmoid ? splat(1) : x) / (1 + exponential(-gate));
    store_some(out + i, factor ? y * load_some(factor + i, size - i) : y, size - i);
  }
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

void delta_step(const float* state, const float* query, const float* key, const float* values,
                float decay, float beta, int rows, int size, float* new_state, float* out) {
  // Two loops, so that the processor overlaps the rows' sums; `out` holds the corrections first.
  for (int r = 0; r < rows; r++)
    out[r] = (values[r] - decay * dot(state + r * size, key, size)) * beta;
  for (int r = 0; r < rows; r++, state += size, new_state += size) {
    Floats correction = splat(out[r]), total{};
    for (int i = 0; i < size; i += LANES) {
      Floats x =
          madd(load_some(key + i, size - i), correction, load_some(state + i, size - i) * decay);
      store_some(new_state + i, x, size - i);
      total = madd(x, load_some(query + i, size - i), total);
    }
    out[r] = sum(total);
  }
}

}  // namespace

#define QUOTE(name) #name
#define NAME(name) QUOTE(name)
const Kernels VARIANT = {NAME(VARIANT), MAX_QUERIES, prepare, multiply, quantize,   rms_norm,
                         activate,      softmax,     to_half, attend,   delta_step, sample};

}  // namespace mtplx
