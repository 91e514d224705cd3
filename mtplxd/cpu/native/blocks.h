// A whole stack of Llama-style decoder blocks as one operation.
#pragma once

#include "ops.h"

namespace mtplx {

struct Norm {
  std::vector<float> gain;  // empty: there is no such norm
  float eps;
};

struct Block {
  Matrix qkv, output, gate_up, down;
  Norm before_attention, before_mlp, query_norm, key_norm;
};

struct Stack {
  std::vector<Block> blocks;
  Norm final_norm;
  int heads, key_heads, head_size;
  float attention_scale;
  std::vector<float> frequencies;
};

// [block][keys, values][key head][capacity][head size], in float16 or float32. Keys are tiled.
struct StackCache {
  char* memory;
  int capacity, offset;
  bool half;
};

// Appends the rows to the cache. With a null `out`, does no more than that needs.
void run_stack(const Machine&, const Stack&, const StackCache&, const float* x, int rows,
               float* out);

}  // namespace mtplx
