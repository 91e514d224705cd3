// Puts an operation on plain memory into MLX's lazy graph.
#pragma once

#include <cstring>
#include <functional>
#include <mutex>
#include <stdexcept>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "ops.h"

namespace mtplx {

namespace mx = mlx::core;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("The native kernel needs ") + what + ".");
}

// Never destroyed: MLX's stream threads may still use it while the process exits.
struct Runtime {
  std::mutex mutex;
  const Kernels* kernels = &portable;
  std::unique_ptr<Pool> pool = std::make_unique<Pool>(1);

  static Runtime& get() {
    static Runtime* runtime = new Runtime;
    return *runtime;
  }
};

// An array's memory, which MLX keeps alive until the operation has run.
struct View {
  char* memory;
  mx::Shape shape;
  mx::Strides strides;
  size_t size, item_size;
  bool dense;
  std::vector<char> copy;

  explicit View(mx::array array)
      : memory(array.size() ? array.data<char>() : nullptr),
        shape(array.shape()),
        strides(array.strides()),
        size(array.size()),
        item_size(array.itemsize()),
        dense(array.flags().row_contiguous) {}

  // The elements in row-major order, copied only if they are not stored that way.
  template <class T = float>
  T* flat() {
    if (dense || size == 0) return (T*)memory;
    copy.resize(size * item_size);
    gather(0, memory, copy.data());
    for (int64_t axis = shape.size() - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
      strides[axis] = stride;
    }
    dense = true;
    return (T*)(memory = copy.data());
  }

  // The elements with at least the last axis contiguous; `strides` gives the other axes.
  char* rows() { return strides.back() == 1 || shape.back() == 1 ? memory : flat<char>(); }

 private:
  char* gather(size_t axis, const char* from, char* to) const {
    if (axis == shape.size()) return (char*)mempcpy(to, from, item_size);
    if (axis + 1 == shape.size() && strides[axis] == 1) {
      return (char*)mempcpy(to, from, shape[axis] * item_size);
    }
    for (int i = 0; i < shape[axis]; i++) {
      to = gather(axis + 1, from + i * strides[axis] * int64_t(item_size), to);
    }
    return to;
  }
};

using Views = std::vector<View>;
using Work = std::function<void(const Device&, Views& inputs, Views& outputs)>;

class Native : public mx::Primitive {
 public:
  explicit Native(Work work)
      : Primitive(mx::default_stream(mx::Device::cpu)), work_(std::move(work)) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    for (mx::array& output : outputs) output.set_data(mx::allocator::malloc(output.nbytes()));
    // An output that nothing reads may be dropped before the work runs, so the work holds it.
    std::vector<std::shared_ptr<mx::array::Data>> held;
    if (outputs.size() > 1) {
      for (mx::array& output : outputs) held.push_back(output.data_shared_ptr());
    }
    mx::cpu::get_command_encoder(stream()).dispatch(
        [work = work_, held, in = Views(inputs.begin(), inputs.end()),
         out = Views(outputs.begin(), outputs.end())]() mutable {
          Runtime& runtime = Runtime::get();
          std::lock_guard lock(runtime.mutex);
          work(Device{*runtime.kernels, *runtime.pool}, in, out);
        });
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::logic_error("Native kernels run on the CPU alone.");
  }

  const char* name() const override { return "Native"; }

 private:
  Work work_;
};

inline std::vector<mx::array> operation(std::vector<mx::Shape> shapes,
                                        const std::vector<mx::Dtype>& types,
                                        const std::vector<mx::array>& inputs, Work work) {
  auto primitive = std::make_shared<Native>(std::move(work));
  return mx::array::make_arrays(std::move(shapes), types, primitive, inputs);
}

inline mx::array operation(mx::Shape shape, mx::Dtype type, std::vector<mx::array> inputs,
                           Work work) {
  auto primitive = std::make_shared<Native>(std::move(work));
  return mx::array(std::move(shape), type, primitive, std::move(inputs));
}

inline mx::array as(mx::Dtype type, const mx::array& x) {
  return mx::astype(x, type, mx::Device::cpu);
}
inline mx::array floats(const mx::array& x) { return as(mx::float32, x); }

}  // namespace mtplx
