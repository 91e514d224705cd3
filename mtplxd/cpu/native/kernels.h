// The single-threaded kernels. kernels.cpp is compiled once for each instruction set.
//
// Every kernel sums in an order fixed by its row alone, so that a row's bits never depend on the
// other rows of a pass or on the number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mtplx {

constexpr int TILE = 16, PAIR = 2 * TILE;
constexpr int PAGE = 64;  // tokens in a page of keys and values

// A weight matrix in tiles of TILE outputs. A tile is a run of lines, and a line holds one 32-bit
// word of each output, so that one vector load serves them all with no horizontal sum.
// With 4 or 8 bits the words are MLX's affine format, and each group's lines are followed by its
// scales and biases: one line of bfloat16 pairs, or two of float32. 16 is bfloat16; 32, float32.
struct Matrix {
  const uint32_t* words;
  int inputs, outputs, bits, group;
  bool wide_scales;
  size_t tile_words;
  const float* bias;  // may be null
  int stride;         // between the rows of a product, which may lie beside other products
};

// How keys and values are kept, by the bits of a channel. With int8, each SCALED channels of a
// token share a Scale, which is a bfloat16.
enum class Precision { float32 = 32, float16 = 16, int8 = 8 };
using Scale = uint16_t;
constexpr int SCALED = 32;
static constexpr int scale_count(int channels) { return (channels + SCALED - 1) / SCALED; }

enum class Activation { silu, gelu, sigmoid };

// Up to Kernels::max_queries queries that share one head of keys and values.
struct Attention {
  static constexpr int CAPACITY = 8;
  int count, key_size, value_size;
  float scale;
  const float* queries[CAPACITY];
  float* outputs[CAPACITY];
  const float* sinks[CAPACITY];  // a score that takes weight and has no value; may be null
  int hidden[CAPACITY], visible[CAPACITY];  // each query sees the keys from one up to the other
  Precision precision;
  // Without pages, they are in MLX's layout: a row for each position, and its scales in another.
  struct Rows {
    const void* channels;
    const Scale* scales;
    size_t stride, scale_stride;
  } keys, values;
  // A page holds a head's keys as [PAGE / TILE][channel][TILE], and its values as [PAGE][channel].
  // After either come its scales, as [scale][PAGE].
  char* const* pages;
  size_t key_offset, value_offset;  // in bytes, within each page
  float* scores;  // scratch: count rows of the most visible keys, rounded up to TILE
};

struct Sampling {
  uint32_t key;  // of the noise
  float temperature;
  int top_k;
  float top_p, min_p;
};

// The margin is the winner's lead over the runner-up, up to MOST_MARGIN.
struct Pick {
  int token;
  float margin;
};
constexpr float MOST_MARGIN = 8;

struct Kernels {
  const char* name;
  int max_queries;
  // Turns a row of inputs into what `multiply` reads: matrix.inputs words at most.
  void (*prepare)(const Matrix&, const float* row, uint32_t* prepared);
  // The products of one pair of tiles. The last pair may have only one.
  void (*multiply)(const Matrix&, int pair, const uint32_t* prepared, int rows, float* out,
                   bool accumulate);
  void (*quantize)(const float* group, int size, int bits, bool wide_scales, bool fit,
                   uint32_t* words, float* scale, float* bias);
  void (*rms_norm)(const float* row, const float* gain, int size, float eps, float* out);
  // out = activation(x) * factor, where factor may be null.
  void (*activate)(Activation, const float* x, const float* factor, int size, float* out);
  // out = x * factor, or with `accumulate` out += x * factor.
  void (*multiply_add)(const float* x, const float* factor, int size, bool accumulate, float* out);
  // Returns the row's log-sum-exp.
  float (*softmax)(const float* row, int size, float* out);
  void (*to_half)(const float* x, int size, uint16_t* out);
  void (*to_int8)(const float* x, int size, int8_t* out, Scale* scales);
  void (*attend)(const Attention&);
  // One token of the gated delta rule on `rows` rows of a head's state.
  void (*delta_step)(const float* state, const float* query, const float* key, const float* values,
                     float decay, float beta, int rows, int size, float* new_state, float* out);
  // `floor` is the lowest logit that top-k keeps.
  Pick (*sample)(const float* logits, int size, const Sampling&, float floor);
};

extern const Kernels portable, avx2, avx512, neon, dotprod;
extern const Kernels avxvnni __attribute__((weak));

}  // namespace mtplx
