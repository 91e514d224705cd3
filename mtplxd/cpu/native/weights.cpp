#include "weights.h"

#include <sys/mman.h>
#include <unistd.h>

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

constexpr size_t HUGE_PAGE = 2 << 20;

char* map(char* place, size_t bytes, int access, int descriptor = -1) {
  const int kind = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* memory = mmap(place, bytes, access, kind | (place ? MAP_FIXED : 0), descriptor, 0);
  if (memory == MAP_FAILED && errno == ENOMEM) throw std::bad_alloc();
  if (memory == MAP_FAILED) throw std::system_error(errno, std::system_category());
  return (char*)memory;
}

template <class T>
T* evaluated(mx::array& array) {
  array = mx::contiguous(array, false, mx::Device::cpu);
  array.eval();
  return array.data<T>();
}

mx::Shape with_last(mx::Shape shape, int size) {
  shape.back() = size;
  return shape;
}

}  // namespace

Mapping::Mapping(size_t nbytes)
    : nbytes(nbytes), range_(map(nullptr, nbytes + HUGE_PAGE, PROT_NONE)) {
  memory = range_ + -uintptr_t(range_) % HUGE_PAGE;
}

Mapping::~Mapping() {
  total_bytes -= filled_;
  munmap(range_, nbytes + HUGE_PAGE);
}

void Mapping::fill(int descriptor, bool copy) {
  constexpr int POPULATE_READ = 22;  // Linux has it since 5.14, and else says EINVAL.
  if (size_t(lseek(descriptor, 0, SEEK_END)) != nbytes) throw std::length_error("it was resized");
  copy ? map(memory, nbytes, PROT_READ | PROT_WRITE) : map(memory, nbytes, PROT_READ, descriptor);
  total_bytes += nbytes - std::exchange(filled_, nbytes);
  madvise(memory, nbytes, MADV_HUGEPAGE);
  // A disk that cannot read the file gives an error here, and not a signal later.
  std::atomic<bool> failed = !copy && madvise(memory, nbytes, POPULATE_READ) && errno == EFAULT;
  Pool(copy ? 4 : 1).run(copy ? divide_up(nbytes, HUGE_PAGE) : 0, [&](size_t page) {
    const ssize_t start = page * HUGE_PAGE, size = std::min(HUGE_PAGE, nbytes - start);
    if (pread(descriptor, memory + start, size, start) != size) failed = true;
  });
  if (failed) throw std::system_error(EIO, std::system_category());
}

void Mapping::release() {
  map(memory, nbytes, PROT_NONE);
  total_bytes -= std::exchange(filled_, 0);
}

// Calls copy(place in the tiles, place in MLX's arrays, bytes) for each word, scale and bias.
template <class Copy>
void Weights::for_parts(Pool& pool, char* words, char* scales, char* biases,
                        const Copy& copy) const {
  const Matrix& matrix = matrices[0];
  const size_t tiles = divide_up(matrix.outputs, TILE);
  const int groups = matrix.group ? matrix.inputs / matrix.group : 1;
  const int lines = size_t(matrix.inputs) * matrix.bits / 32 / groups;
  pool.run(matrices.size() * tiles, [&, groups, lines](size_t tile) {
    const size_t first = tile / tiles * matrix.outputs + tile % tiles * TILE;
    const int rows = std::min<int>(TILE, matrix.outputs - tile % tiles * TILE);
    uint32_t* line = (uint32_t*)memory_.get() + tile * matrix.tile_words;
    for (int group = 0; group < groups; group++, line += matrix.tile_words / groups) {
      for (int row = 0; row < rows; row++) {
        const size_t index = (first + row) * groups + group;
        char* word = (char*)(line + row);
        for (int i = 0; i < lines; i++, word += 4 * TILE) {
          copy(word, words + (index * lines + i) * 4, 4);
        }
        if (matrix.wide_scales) {
          copy(word, scales + index * 4, 4), copy(word + 4 * TILE, biases + index * 4, 4);
        } else if (matrix.group) {
          copy(word, scales + index * 2, 2), copy(word + 2, biases + index * 2, 2);
        }
      }
    }
  });
}

Weights::Weights(mx::array weight, std::optional<mx::array> scales, std::optional<mx::array> biases,
                 std::optional<mx::array> bias, int bits, std::shared_ptr<Mapping> file,
                 size_t start) {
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

  nbytes = experts * tiles * matrix.tile_words * 4;
  require(!file || (start <= file->nbytes && nbytes <= file->nbytes - start && start % 64 == 0),
          "a file that has the whole matrix");
  memory_ = file ? std::shared_ptr<char>(file, file->memory + start) : allocate(nbytes);
  for (size_t expert = 0; expert < experts; expert++) {
    uint32_t* words = (uint32_t*)memory_.get() + expert * tiles * matrix.tile_words;
    if (!file) std::fill_n(words + (tiles - 1) * matrix.tile_words, matrix.tile_words, 0);
    matrix.words = words, matrix.bias = bias ? &bias_[expert * matrix.outputs] : nullptr;
    matrices.push_back(matrix);
  }
  if (file) return;
  char* words = evaluated<char>(weight);
  char* scale = scales ? evaluated<char>(*scales) : nullptr;
  char* offset = scales ? evaluated<char>(*biases) : nullptr;
  Runtime& runtime = Runtime::get();
  std::lock_guard lock(runtime.mutex);
  for_parts(*runtime.pool, words, scale, offset,
            [](char* tiled, char* plain, size_t bytes) { std::memcpy(tiled, plain, bytes); });
}

std::vector<mx::array> Weights::untiled() const {
  const Matrix& matrix = matrices[0];
  require(matrix.group, "a quantized matrix");
  const mx::Shape whole(shape.begin(), shape.end());
  const mx::Shape groups = with_last(whole, matrix.inputs / matrix.group);
  const mx::Dtype type = matrix.wide_scales ? mx::float32 : mx::bfloat16;
  Work work = [owner = shared_from_this()](auto& device, Views&, Views& out) {
    auto copy = [](char* tiled, char* plain, size_t bytes) { std::memcpy(plain, tiled, bytes); };
    owner->for_parts(device.pool, out[0].memory, out[1].memory, out[2].memory, copy);
  };
  return operation({with_last(whole, matrix.inputs * matrix.bits / 32), groups, groups},
                   {mx::uint32, type, type}, {}, work);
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
