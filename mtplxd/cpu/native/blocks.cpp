#include "blocks.h"

#include <cmath>

namespace mtplx {
namespace {

class Pass {
 public:
  Pass(const Device& device, const Stack& stack, const std::vector<Span>& spans,
       const float* x, const std::vector<int>& positions, const std::vector<float>& angles)
      : device(device),
        kernels(device.kernels),
        stack(stack),
        spans(spans),
        width(stack.final_norm.gain.size()),
        rotations(stack.ropes.begin(), stack.ropes.end()) {
    const AttentionShape& shape = stack.attention;
    for (size_t index = 0; index < spans.size(); index++) {
      const Span& span = spans[index];
      first_rows.push_back(owners.size());
      owners.insert(owners.end(), span.rows, index);
      add_query_groups(device, query_groups, index, shape.key_heads,
                       span.rows * (shape.heads / shape.key_heads));
    }
    rows = owners.size();
    for (Rotation& rotation : rotations) {
      for (size_t row = 0; row < positions.size(); row++) {
        const size_t first = angles.size() / positions.size() * row;
        rotation.add_position(positions[row], angles.empty() ? nullptr : &angles[first]);
      }
    }
    size_t widest_input = 0, widest_output = 0;
    for (const Block& block : stack.blocks) {
      widest_input = std::max<size_t>(
          {widest_input, width, size_t(block.output.inputs), size_t(block.down.inputs)});
      widest_output = std::max<size_t>(
          {widest_output, size_t(block.input.outputs), size_t(block.gate_up.outputs)});
    }
    prepared = scratch<uint32_t>(rows * widest_input);
    // Rows start on cache lines, so that two threads never write to the same one.
    Line* lines = scratch<Line>(divide_up(rows * (width + widest_input + widest_output), TILE));
    residual = lines->values;
    inputs = residual + rows * width;
    projected = inputs + rows * widest_input;
    std::copy_n(x, rows * width, residual);
  }

  void project_input(const Block& block) {
    project(block.input, projected, false, [&](int row, float* input) {
      normalize(block.before_mixer, residual + row * width, input);
    });
  }

  void append_kv(const Block& block) {
    const AttentionShape& shape = stack.attention;
    device.for_rows(rows, block.input.outputs, [&](int row) {
      auto place = [&](const Norm& norm, float* head) {
        if (!norm.gain.empty()) normalize(norm, head, head);
        rotations[block.rope_index].apply(row, head);
      };
      for (int head = 0; head < shape.heads; head++)
        place(block.query_norm, query(block, row, head));
      float* key = query(block, row, shape.heads);
      for (int head = 0; head < shape.key_heads; head++, key += shape.head_size) {
        place(block.key_norm, key);
        write_to_page(stack.pages.slab(block.slot, false, head), row, key);
        write_to_page(stack.pages.slab(block.slot, true, head), row,
                      key + shape.key_heads * shape.head_size);
      }
    });
  }

  void attend(const Block& block) {
    const AttentionShape& shape = stack.attention;
    const PageLayout& layout = stack.pages;
    const int heads_per_key = shape.heads / shape.key_heads, size = shape.head_size;
    device.pool.run(query_groups.size(), [&](int piece) {
      const QueryGroup& group = query_groups[piece];
      const Span& span = spans[group.sequence];
      Attention job{};
      job.count = group.count;
      job.key_size = job.value_size = size;
      job.scale = shape.scale;
      job.precision = layout.precision;
      job.pages = span.pages.data();
      job.key_offset = layout.slab(block.slot, false, group.key_head) * layout.slab_bytes();
      job.value_offset = layout.slab(block.slot, true, group.key_head) * layout.slab_bytes();
      job.scores = scratch<float>(size_t(job.count) * (span.offset + span.rows + TILE));
      for (int slot = 0; slot < job.count; slot++) {
        const int step = (group.first + slot) / heads_per_key;
        const int head = group.key_head * heads_per_key + (group.first + slot) % heads_per_key;
        const size_t row = first_rows[group.sequence] + step;
        job.queries[slot] = query(block, row, head);
        job.outputs[slot] = inputs + row * block.output.inputs + head * size;
        job.visible[slot] = span.offset + step + 1;
      }
      kernels.attend(job);
      for (int slot = 0; shape.gated && slot < job.count; slot++) {
        float* output = job.outputs[slot];
        kernels.activate(Activation::sigmoid, job.queries[slot] + size, output, size, output);
      }
    });
  }

  void recur(const Block& block) {
    const int heads = stack.delta.heads;
    device.pool.run(spans.size() * (heads + 1), [&](int piece) {
      const int sequence = piece / (heads + 1), head = piece % (heads + 1);
      head < heads ? recur_head(block, sequence, head) : write_tape(block, sequence);
    });
  }

  void feed_forward(const Block& block) {
    add_to_residual(block, block.output, [](int, float*) {});
    project(block.gate_up, projected, false, [&](int row, float* input) {
      normalize(block.before_mlp, residual + row * width, input);
    });
    add_to_residual(block, block.down, [&](size_t row, float* input) {
      const float* gate = projected + row * block.gate_up.outputs;
      kernels.activate(Activation::silu, gate, gate + block.down.inputs, block.down.inputs, input);
    });
  }

  void copy_residual(float* out, size_t stride) {
    for (int row = 0; row < rows; row++) {
      std::copy_n(residual + row * width, width, out + row * stride);
    }
  }

  void finish(float* out, size_t stride) {
    device.for_rows(rows, width, [&](int row) {
      normalize(stack.final_norm, residual + row * width, out + row * stride);
    });
  }

 private:
  struct alignas(64) Line {
    float values[TILE];
  };

  void normalize(const Norm& norm, const float* row, float* out) {
    kernels.rms_norm(row, norm.gain.data(), norm.gain.size(), norm.eps, out);
  }

  // make_input(row, input) writes a row of the matrix's input.
  template <class MakeInput>
  void project(const Projection& projection, float* out, bool accumulate,
               const MakeInput& make_input) {
    const size_t size = projection.inputs;
    device.for_rows(rows, 4 * size, [&](int row) {
      make_input(row, inputs + row * size);
      kernels.prepare(projection.matrices[0], inputs + row * size, prepared + row * size);
    });
    multiply_prepared(device, projection.matrices, prepared, rows, out, accumulate);
  }

  template <class MakeInput>
  void add_to_residual(const Block& block, const Projection& last, const MakeInput& make_input) {
    project(last, residual, true, [&](int row, float* input) {
      make_input(row, input);
      for (int i = 0; block.residual_scale != 1 && i < last.inputs; i++) {
        input[i] *= block.residual_scale;
      }
    });
  }

  float* query(const Block& block, size_t row, int head) {
    const AttentionShape& shape = stack.attention;
    return projected + row * block.input.outputs + head * shape.head_size * (shape.gated ? 2 : 1);
  }

  void write_to_page(int slab, int row, const float* channels) {
    const Span& span = spans[owners[row]];
    const PageLayout& layout = stack.pages;
    const int place = span.offset + row - first_rows[owners[row]], size = layout.head_size;
    const void* token = channels;
    if (layout.precision != Precision::float32) {
      uint16_t* narrow = scratch<uint16_t>(size);
      layout.scales() ? kernels.to_int8(channels, size, (int8_t*)narrow, narrow + size / 2)
                      : kernels.to_half(channels, size, narrow);
      token = narrow;
    }
    layout.write(span.pages[place / PAGE], slab, place % PAGE, (const char*)token);
  }

  // Step 0 is the tape's first unsettled token. The convolution also reads a few before it.
  const float* token(const Block& block, int sequence, int step) {
    const Span& span = spans[sequence];
    if (step >= span.taped) {
      return projected + size_t(first_rows[sequence] + step - span.taped) * block.input.outputs;
    }
    const size_t row = block.slot * span.tape_rows + stack.delta.taps - 1 + step;
    return span.tape + row * stack.delta.tape_width();
  }

  void write_tape(const Block& block, int sequence) {
    const Span& span = spans[sequence];
    const int first = span.settled - (stack.delta.taps - 1), end = span.taped + span.rows;
    const size_t size = stack.delta.tape_width();
    float* to = span.next_tape + block.slot * (end - first) * size;
    for (int step = first; step < end; step++, to += size) {
      std::copy_n(token(block, sequence, step), size, to);
    }
  }

  void recur_head(const Block& block, int sequence, int head) {
    constexpr int SPAN = 32;  // rows of the state that stay in the first-level cache
    const Span& span = spans[sequence];
    const DeltaShape& shape = stack.delta;
    const int keys = shape.key_size, values = shape.value_size, channels = shape.channels();
    const int steps = span.taped + span.rows;
    // For each step: its query, key, values, output, write gate and decay.
    const size_t stride = 2 * keys + 2 * values + 2;
    float* unsettled = scratch<float>(SPAN * keys + steps * stride);
    float* prepared = unsettled + SPAN * keys;

    const int key_head = head / (shape.heads / shape.key_heads);
    for (int step = 0; step < steps; step++) {
      float* to = prepared + step * stride;
      auto convolve = [&](int channel, int size, float* out) {
        for (int tap = 0; tap < shape.taps; tap++) {
          kernels.multiply_add(token(block, sequence, step - shape.taps + 1 + tap) + channel,
                               &block.taps[tap * channels + channel], size, tap > 0, out);
        }
      };
      convolve(key_head * keys, keys, to);
      convolve((shape.key_heads + key_head) * keys, keys, to + keys);
      convolve(2 * shape.key_heads * keys + head * values, values, to + 2 * keys);
      kernels.activate(Activation::silu, to, nullptr, 2 * keys + values, to);
      normalize(block.query_norm, to, to);
      normalize(block.key_norm, to + keys, to + keys);
      const float* gates = token(block, sequence, step) + channels;
      const float decay = gates[shape.heads + head] + block.decay_bias[head];
      const float softplus = std::max(decay, 0.f) + std::log1p(std::exp(-std::abs(decay)));
      to[stride - 2] = 1 / (1 + std::exp(-gates[head]));
      to[stride - 1] = std::exp(-block.decay_rate[head] * softplus);
    }

    for (int first = 0; first < values; first += SPAN) {
      const size_t start = block.slot * shape.state_size() + size_t(head * values + first) * keys;
      const float* state = span.state + start;
      for (int step = 0; step < steps; step++) {
        float* at = prepared + step * stride;
        float* next = step < span.settled ? span.next_state + start : unsettled;
        kernels.delta_step(state, at, at + keys, at + 2 * keys + first, at[stride - 1],
                           at[stride - 2], std::min(SPAN, values - first), keys, next,
                           at + 2 * keys + values + first);
        state = next;
      }
    }

    for (int step = span.taped; step < steps; step++) {
      const size_t row = first_rows[sequence] + step - span.taped;
      const float* gate = token(block, sequence, step) + shape.tape_width() + head * values;
      float* out = inputs + row * block.output.inputs + head * values;
      normalize(block.output_norm, prepared + step * stride + 2 * keys + values, out);
      kernels.activate(Activation::silu, gate, out, values, out);
    }
  }

  const Device& device;
  const Kernels& kernels;
  const Stack& stack;
  const std::vector<Span>& spans;
  const size_t width;
  std::vector<Rotation> rotations;
  std::vector<int> first_rows, owners;  // of each span; of each row
  std::vector<QueryGroup> query_groups;
  int rows;
  float *residual, *inputs, *projected;
  uint32_t* prepared;
};

}  // namespace

void run_stack(const Device& device, const Stack& stack, const std::vector<Span>& spans,
               const float* x, const std::vector<int>& positions, const std::vector<float>& angles,
               const std::vector<int>& aux_layers, float* out) {
  Pass pass(device, stack, spans, x, positions, angles);
  const size_t width = stack.final_norm.gain.size(), stride = width * (1 + aux_layers.size());
  auto capture = [&](int block) {
    for (size_t index = 0; out && index < aux_layers.size(); index++) {
      if (aux_layers[index] == block) pass.copy_residual(out + (1 + index) * width, stride);
    }
  };
  capture(-1);
  for (const Block& block : stack.blocks) {
    pass.project_input(block);
    block.is_delta() ? pass.recur(block) : pass.append_kv(block);
    if (!out && &block == &stack.blocks.back()) return;
    if (!block.is_delta()) pass.attend(block);
    pass.feed_forward(block);
    capture(&block - stack.blocks.data());
  }
  pass.finish(out, stride);
}

}  // namespace mtplx
