// A whole stack of decoder blocks as one operation, on the rows of several sequences.
#pragma once

#include "ops.h"
#include "pages.h"

namespace mtplx {

struct Norm {
  std::vector<float> gain;  // empty: there is no such norm
  float eps;
};

struct AttentionShape {
  int heads, key_heads, head_size;
  float scale;
  bool gated;  // each query is followed by a gate for its head's output

  bool operator==(const AttentionShape&) const = default;
};

struct DeltaShape {
  int heads, key_heads, key_size, value_size, taps;

  int channels() const { return 2 * key_heads * key_size + heads * value_size; }
  // What the recurrence needs of a token: the channels, then write and decay gates for each head.
  int tape_width() const { return channels() + 2 * heads; }
  size_t state_size() const { return size_t(heads) * value_size * key_size; }
  bool operator==(const DeltaShape&) const = default;
};

// Matrices that share an input, and whose products lie side by side.
struct Projection {
  std::vector<Matrix> matrices;
  int inputs, outputs;
};

// One decoder block. The input projection of an attention block gives queries, keys and values.
// That of a gated delta block gives a row of the tape, then the output gate.
struct Block {
  Norm before_mixer, before_mlp, query_norm, key_norm, output_norm;
  float residual_scale;  // of what the mixer and the MLP add
  AttentionShape attention;
  Rope rope;
  DeltaShape delta;
  std::vector<float> taps;  // [tap][channel]; empty in an attention block
  std::vector<float> decay_rate, decay_bias;
  Projection input, output, gate_up, down;
  int slot;        // its place among the blocks of its kind
  int rope_index;  // in the stack's

  bool is_delta() const { return !taps.empty(); }
};

// Blocks of one kind have one shape.
struct Stack {
  std::vector<Block> blocks;
  Norm final_norm;
  AttentionShape attention;
  DeltaShape delta;
  std::vector<Rope> ropes;
  PageLayout pages;
};

// One sequence's rows in a pass, and its cache.
//
// A recurrence cannot be undone, so the delta states lag behind by the tokens on the tape. A pass
// runs the tape's tokens and then its own. The first `settled` of them move the stored states, and
// the rest go on the next tape, from which a rollback cuts them.
struct Span {
  int rows, offset;
  std::vector<char*> pages;
  const float* state;  // [delta block][head][value][key]
  float* next_state;   // may be the same memory
  const float* tape;   // [delta block][tape_rows][tape width], after taps - 1 settled tokens
  float* next_tape;
  int tape_rows, taped, settled;
};

// Appends the rows to their caches. With a null `out`, does no more than that needs. A row of `out`
// is the normed state, then the residual stream after each of `aux_layers`, where -1 is the input.
// `angles` is empty, or has for each row one more for each frequency of the rotary embedding.
void run_stack(const Device&, const Stack&, const std::vector<Span>&, const float* x,
               const std::vector<int>& positions, const std::vector<float>& angles,
               const std::vector<int>& aux_layers, float* out);

}  // namespace mtplx
