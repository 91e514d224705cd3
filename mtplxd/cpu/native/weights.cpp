#include "weights.h"

#include <sys/mman.h>

namespace mtplx {
namespace {

// Weights stream faster from huge pages, so small matrices share larger allocations.
std::shared_ptr<char> allocate(size_t bytes) {
  constexpr size_t SMALL = 4096, CHUNK = 16 << 20;
  auto fresh = [](size_t bytes) {
    auto owner = std::make_shared<mx::array::Data>(mx::allocator::malloc(bytes + SMALL));
    char* start = (char*)((uintptr_t(owner->buffer().raw_ptr()) + SMALL - 1) / SMALL * SMALL);
    madvise(start, bytes / SMALL * SMALL, MADV_HUGEPAGE);
    return std::shared_ptr<char>(owner, start);
  };
  if (bytes > CHUNK / 4 || bytes < CHUNK / 256) return fresh(bytes);
  static thread_local std::weak_ptr<char> current;
  static thread_local size_t used;
  auto chunk = current.lock();
  if (!chunk || used + bytes > CHUNK) current = chunk = fresh(CHUNK), used = 0;
  used += bytes;
  return std::shared_ptr<char>(chunk, chunk.get() + used - bytes);
}

template <class T>
const T* evaluated(mx::array& array) {
  array = mx::contiguous(array, false, mx::Device::cpu);
  array.eval();
  return array.data<T>();
}

mx::Shape with_last(mx::Shape shape, int size) {
  shape.back() = size;
  return shape;
}

}  // namespace

Weights::Weights(mx::array weight, std::optional<mx::array> scales, std::optional<mx::array> biases,
                 std::optional<mx::array> bias, int bits) {
  require((weight.ndim() == 2 || weight.ndim() == 3) && weight.size(),
          "a matrix, or one for each expert");
  Matrix matrix{};
  matrix.stride = matrix.outputs = weight.shape(-2);
  int groups = 1, scale_lines = 0;
  if (scales) {
    require(weight.dtype() == mx::uint32 && (bits == 4 || bits == 8), "weights of 4 or 8 bits");
    require(biases && scales->shape() == biases->shape() && scales->ndim() == weight.ndim() &&
                scales->size() && with_last(scales->shape(), 1) == with_last(weight.shape(), 1),
            "a scale and a bias for each group");
    groups = scales->shape(-1);
    matrix.inputs = weight.shape(-1) * 32 / bits;
    matrix.group = matrix.inputs / groups;
    require(matrix.group * groups == matrix.inputs &&
                (matrix.group == 32 || matrix.group == 64 || matrix.group == 128),
            "groups of 32, 64 or 128");
    matrix.wide_scales = scales->dtype() != mx::bfloat16 || biases->dtype() != mx::bfloat16;
    scale_lines = matrix.wide_scales ? 2 : 1;
    if (matrix.wide_scales) scales = floats(*scales), biases = floats(*biases);
  } else {
    matrix.inputs = weight.shape(-1);
    bits = weight.dtype() == mx::bfloat16 && matrix.inputs % 2 == 0 ? 16 : 32;
    if (bits == 32) weight = floats(weight);
  }
  matrix.bits = bits;
  shape.assign(weight.shape().begin(), weight.shape().end());
  shape.back() = matrix.inputs;
  const size_t experts = weight.ndim() == 3 ? weight.shape(0) : 1,
               tiles = divide_up(matrix.outputs, TILE);
  const int lines = size_t(matrix.inputs) * bits / 32 / groups;
  matrix.tile_words = size_t(groups) * (lines + scale_lines) * TILE;
  if (bias) {
    require(bias->size() == experts * matrix.outputs, "a bias for each output");
    const float* values = evaluated<float>(*(bias = floats(*bias)));
    bias_.assign(values, values + bias->size());
  }

  const char* words = evaluated<char>(weight);
  const char* scale = scales ? evaluated<char>(*scales) : nullptr;
  const char* offset = scales ? evaluated<char>(*biases) : nullptr;
  const size_t nbytes = experts * tiles * matrix.tile_words * 4;
  memory_ = allocate(nbytes);
  for (size_t expert = 0; expert < experts; expert++) {
    matrix.words = (uint32_t*)memory_.get() + expert * tiles * matrix.tile_words;
    matrix.bias = bias ? &bias_[expert * matrix.outputs] : nullptr;
    matrices.push_back(matrix);
  }
  Runtime& runtime = Runtime::get();
  std::lock_guard lock(runtime.mutex);
  runtime.pool->run(experts * tiles, [&](size_t tile) {
    const size_t first = tile / tiles * matrix.outputs + tile % tiles * TILE;
    const int rows = std::min<int>(TILE, matrix.outputs - tile % tiles * TILE);
    uint32_t* to = (uint32_t*)memory_.get() + tile * matrix.tile_words;
    if (rows < TILE) std::fill_n(to, matrix.tile_words, 0);
    for (int group = 0; group < groups; group++, to += (lines + scale_lines) * TILE) {
      for (int row = 0; row < rows; row++) {
        const size_t index = (first + row) * groups + group;
        const char* from = words + index * lines * 4;
        uint32_t* word = to + row;
        for (int line = 0; line < lines; line++, word += TILE)
          std::memcpy(word, from + line * 4, 4);
        if (scale_lines == 1) {
          std::memcpy(word, scale + index * 2, 2);
          std::memcpy((char*)word + 2, offset + index * 2, 2);
        } else if (scale_lines == 2) {
          std::memcpy(word, scale + index * 4, 4), std::memcpy(word + TILE, offset + index * 4, 4);
        }
      }
    }
  });
}

mx::array Weights::matmul(const mx::array& x) const {
  const Matrix& matrix = matrices[0];
  require(matrices.size() == 1 && x.ndim() && x.shape(-1) == matrix.inputs,
          "rows as wide as the matrix");
  return operation(with_last(x.shape(), matrix.outputs), mx::float32, {floats(x)},
                   [owner = shared_from_this(), &matrix](auto& device, Views& in, Views& out) {
                     mtplx::matmul(device, matrix, in[0].flat(), in[0].size / matrix.inputs,
                                   out[0].flat());
                   });
}

mx::array Weights::expert_matmul(const mx::array& x, const mx::array& choices) const {
  require(x.ndim() && x.shape(-1) == matrices[0].inputs && x.size() == choices.size() * x.shape(-1),
          "one expert for each row");
  return operation(with_last(x.shape(), matrices[0].outputs), mx::float32,
                   {floats(x), as(mx::uint32, choices)},
                   [owner = shared_from_this()](auto& device, Views& in, Views& out) {
                     mtplx::expert_matmul(device, owner->matrices, in[0].flat(),
                                          in[1].flat<uint32_t>(), in[1].size, out[0].flat());
                   });
}

mx::array Weights::lookup(const mx::array& rows) const {
  const Matrix& matrix = matrices[0];
  mx::Shape shape = rows.shape();
  shape.push_back(matrix.inputs);
  return operation(shape, mx::float32, {as(mx::int32, rows)},
                   [owner = shared_from_this(), &matrix](auto& device, Views& in, Views& out) {
                     const int32_t* rows = in[0].flat<int32_t>();
                     device.for_rows(in[0].size, matrix.inputs, [&](size_t i) {
                       read_row(matrix, std::clamp(rows[i], 0, matrix.outputs - 1),
                                out[0].flat() + i * matrix.inputs);
                     });
                   });
}

mx::array Weights::shortlist(const mx::array& x, const mx::array& rows,
                             const Weights& exact) const {
  const Matrix &rough = matrices[0], &fine = exact.matrices[0];
  require(x.ndim() == 2 && x.shape(1) == rough.inputs && fine.inputs == rough.inputs &&
              rows.shape() == mx::Shape{rough.outputs},
          "inputs as wide as the matrices, and the place of each row");
  Work work = [owners = std::pair(shared_from_this(), exact.shared_from_this()), &rough, &fine](
                  auto& device, Views& in, Views& out) {
    mtplx::shortlist(device, rough, fine, in[1].flat<uint32_t>(), in[0].flat(), in[0].shape[0],
                     out[0].flat());
  };
  return operation({x.shape(0), fine.outputs}, mx::float32, {floats(x), as(mx::int32, rows)}, work);
}

}  // namespace mtplx
