#include "blocks.h"

#include <memory>

namespace mtplx {
namespace {

class Pass {
 public:
  Pass(const Machine& machine, const Stack& stack, const StackCache& cache, const float* x,
       int rows)
      : machine(machine),
        kernels(machine.kernels),
        stack(stack),
        cache(cache),
        rows(rows),
        width(stack.blocks[0].qkv.inputs),
        head_size(stack.head_size),
        rotation(stack.frequencies.data(), head_size / 2, 1, cache.offset, rows) {
    size_t widest_input = 0, widest_output = 0;
    for (const Block& block : stack.blocks) {
      widest_input = std::max<size_t>(
          {widest_input, width, size_t(block.output.inputs), size_t(block.down.inputs)});
      widest_output = std::max<size_t>(
          {widest_output, size_t(block.qkv.outputs), size_t(block.gate_up.outputs)});
    }
    prepared = scratch<uint32_t>(rows * widest_input);
    // Rows start on cache lines, so that two threads never write to the same one.
    Line* lines = scratch<Line>(divide_up(rows * (width + widest_input + widest_output), TILE));
    residual = lines->values;
    inputs = residual + rows * width;
    projected = inputs + rows * widest_input;
    std::copy_n(x, rows * width, residual);
  }

  void remember(int index) {
    const Block& block = stack.blocks[index];
    project(block.qkv, projected, false, [&](int row, float* input) {
      normalize(block.before_attention, residual + row * width, input);
    });
    machine.for_rows(rows, block.qkv.outputs, [&](int row) {
      float* head = projected + size_t(row) * block.qkv.outputs;
      for (int h = 0; h < stack.heads + stack.key_heads; h++, head += head_size) {
        const Norm& norm = h < stack.heads ? block.query_norm : block.key_norm;
        if (!norm.gain.empty()) normalize(norm, head, head);
        rotation.apply(row, false, head);
        if (h >= stack.heads)
          append(index, h - stack.heads, row, head, head + stack.key_heads * head_size);
      }
    });
  }

  void attend(int index) {
    const Block& block = stack.blocks[index];
    const int heads_per_key = stack.heads / stack.key_heads;
    Attention shared{};
    shared.key_size = shared.value_size = shared.value_stride = head_size;
    shared.scale = stack.attention_scale;
    shared.layout = cache.half ? Attention::tiled_half : Attention::tiled;
    attention(machine, shared, stack.key_heads, heads_per_key, rows, cache.offset + rows,
              [&](Attention& job, int slot, int head, size_t row) {
                job.queries[slot] = projected + row * block.qkv.outputs + head * head_size;
                job.outputs[slot] = inputs + row * block.output.inputs + head * head_size;
                job.visible[slot] = cache.offset + row + 1;
                job.keys = stored(index, 0, head / heads_per_key);
                job.values = stored(index, 1, head / heads_per_key);
              });
    project(block.output, residual, true, [](int, float*) {});
  }

  void feed_forward(int index) {
    const Block& block = stack.blocks[index];
    project(block.gate_up, projected, false, [&](int row, float* input) {
      normalize(block.before_mlp, residual + row * width, input);
    });
    project(block.down, residual, true, [&](size_t row, float* input) {
      const float* gate = projected + row * block.gate_up.outputs;
      kernels.activate(Activation::silu, gate, gate + block.down.inputs, block.down.inputs, input);
    });
  }

  void finish(float* out) {
    machine.for_rows(rows, width, [&](int row) {
      normalize(stack.final_norm, residual + row * width, out + row * width);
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
  void project(const Matrix& matrix, float* out, bool accumulate, const MakeInput& make_input) {
    const size_t size = matrix.inputs;
    machine.for_rows(rows, 4 * size, [&](int row) {
      make_input(row, inputs + row * size);
      kernels.prepare(matrix, inputs + row * size, prepared + row * size);
    });
    multiply_prepared(machine, matrix, prepared, rows, out, accumulate);
  }

  char* stored(size_t block, int part, int key_head) {
    const size_t head_bytes = size_t(cache.capacity) * head_size * (cache.half ? 2 : 4);
    return cache.memory + ((block * 2 + part) * stack.key_heads + key_head) * head_bytes;
  }

  void append(int block, int key_head, int row, const float* key, const float* value) {
    const size_t position = cache.offset + row;
    auto write = [&]<class T>(const T* key, const T* value) {
      T* tile = (T*)stored(block, 0, key_head) + position / TILE * TILE * head_size;
      for (int i = 0; i < head_size; i++) tile[i * TILE + position % TILE] = key[i];
      std::copy_n(value, head_size, (T*)stored(block, 1, key_head) + position * head_size);
    };
    if (!cache.half) return write(key, value);
    uint16_t* halves = scratch<uint16_t>(2 * head_size);
    kernels.to_half(key, head_size, halves);
    kernels.to_half(value, head_size, halves + head_size);
    write(halves, halves + head_size);
  }

  const Machine& machine;
  const Kernels& kernels;
  const Stack& stack;
  const StackCache& cache;
  const int rows;
  const size_t width;
  const int head_size;
  const Rotation rotation;
  float *residual, *inputs, *projected;
  uint32_t* prepared;
};

}  // namespace

void run_stack(const Machine& machine, const Stack& stack, const StackCache& cache, const float* x,
               int rows, float* out) {
  Pass pass(machine, stack, cache, x, rows);
  for (size_t block = 0; block < stack.blocks.size(); block++) {
    pass.remember(block);
    if (!out && block + 1 == stack.blocks.size()) return;
    pass.attend(block);
    pass.feed_forward(block);
  }
  pass.finish(out);
}

}  // namespace mtplx
