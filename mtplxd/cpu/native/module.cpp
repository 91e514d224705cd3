// The Python module, and the choice of instruction set.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

#include "functions.h"
#include "stack.h"

namespace mtplx {
namespace {

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    found.push_back(&avx512);
  }
  // Older compilers cannot build this variant, or ask for it by name.
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (has_avx2 && features & 1 << 4 && &avxvnni) found.push_back(&avxvnni);
  if (has_avx2) found.push_back(&avx2);
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&dotprod);
  found.push_back(&neon);
#endif
  found.push_back(&portable);
  return found;
}

std::vector<std::string> variants() {
  std::vector<std::string> names;
  for (const Kernels* kernels : runnable()) names.push_back(kernels->name);
  return names;
}

void configure(const std::string& variant, int threads) {
  const auto choices = runnable();
  const auto chosen = std::ranges::find(choices, variant, &Kernels::name);
  require(chosen != choices.end() && threads > 0,
          "a variant that this processor runs, and a thread");
  Runtime& runtime = Runtime::get();
  std::lock_guard lock(runtime.mutex);
  runtime.kernels = *chosen;
  if (runtime.pool->size() != threads) runtime.pool = std::make_unique<Pool>(threads);
}

}  // namespace
}  // namespace mtplx

NB_MODULE(_native, module) {
  namespace nb = nanobind;
  using namespace mtplx;
  using namespace nb::literals;
  nb::set_leak_warnings(false);  // a model that is still loaded at exit is no leak

  module.def("variants", variants);
  module.def("configure", configure, nb::call_guard<nb::gil_scoped_release>());
  module.def("rms_norm", rms_norm, "x"_a, "weight"_a.none(), "eps"_a);
  for (auto [name, kind] : {std::pair{"silu", Activation::silu},
                            {"gelu", Activation::gelu},
                            {"sigmoid", Activation::sigmoid}}) {
    module.def(name, [kind](const array& x) { return activate(kind, x); });
  }
  module.def("layer_norm", layer_norm);
  module.def("softmax", softmax);
  module.def("rope", rope);
  module.def("attention", attend, "queries"_a, "keys"_a, "values"_a, "scale"_a, "window"_a.none(),
             "sinks"_a = nb::none(), "scales"_a = std::vector<array>(), "causal"_a = true);
  module.def("attend_pages", attend_pages);
  module.def("to_int8", to_int8);
  module.def("attend_within", attend_within);
  module.def("depthwise_conv", depthwise_conv);
  module.def("gated_delta", gated_delta);
  module.def("quantize", quantize);
  module.def("sample", sample_rows);

  auto view = [](const void* memory, size_t bytes) {
    return nb::steal(PyMemoryView_FromMemory((char*)memory, bytes, PyBUF_READ));
  };
  module.def("mapped_bytes", [] { return Mapping::total_bytes.load(); });
  nb::class_<Mapping>(module, "Mapping")
      .def(nb::new_([](size_t nbytes) { return std::make_shared<Mapping>(nbytes); }))
      .def("fill", &Mapping::fill, nb::call_guard<nb::gil_scoped_release>())
      .def("release", &Mapping::release)
      .def(
          "view", [=](Mapping& file) { return view(file.memory, file.nbytes); },
          nb::keep_alive<0, 1>());
  nb::class_<Weights>(module, "Weights")
      .def(nb::new_([](array weight, Optional scales, Optional biases, Optional bias, int bits,
                       Mapping* file, size_t start) {
             nb::gil_scoped_release released;
             return std::make_shared<Weights>(weight, scales, biases, bias, bits,
                                              file ? file->shared_from_this() : nullptr, start);
           }),
           "weight"_a, "scales"_a.none(), "biases"_a.none(), "bias"_a.none(), "bits"_a,
           "file"_a = nb::none(), "start"_a = 0)
      .def(
          "view", [=](Weights& all) { return view(all.matrices[0].words, all.nbytes); },
          nb::keep_alive<0, 1>())
      .def_ro("nbytes", &Weights::nbytes)
      .def("untiled", &Weights::untiled)
      .def_ro("shape", &Weights::shape)
      .def("matmul", &Weights::matmul)
      .def("expert_matmul", &Weights::expert_matmul)
      .def("shortlist", &Weights::shortlist)
      .def("lookup", &Weights::lookup);
  nb::class_<AttentionShape>(module, "AttentionShape")
      .def(nb::init<int, int, int, float, bool>());
  nb::class_<Norm>(module, "Norm").def(nb::init<std::vector<float>, float>());
  nb::class_<Rope>(module, "Rope").def(nb::init<std::vector<float>, bool, float>());
  nb::class_<BlockDescription>(module, "Block")
      .def(nb::init<>())
      .def_rw("weights", &BlockDescription::weights)
      .def_rw("before_mixer", &Block::before_mixer)
      .def_rw("before_mlp", &Block::before_mlp)
      .def_rw("query_norm", &Block::query_norm)
      .def_rw("key_norm", &Block::key_norm)
      .def_rw("output_norm", &Block::output_norm)
      .def_rw("residual_scale", &Block::residual_scale)
      .def_rw("attention", &Block::attention)
      .def_rw("rope", &Block::rope)
      .def_rw("delta", &Block::delta)
      .def_rw("taps", &Block::taps)
      .def_rw("decay_rate", &Block::decay_rate)
      .def_rw("decay_bias", &Block::decay_bias);
  nb::class_<DeltaShape>(module, "DeltaShape").def(nb::init<int, int, int, int, int>());
  nb::class_<StackCache>(module, "StackCache")
      .def_ro("offset", &StackCache::offset)
      .def_prop_ro("nbytes", &StackCache::nbytes)
      .def_prop_ro("is_trimmable", &StackCache::is_trimmable)
      .def("rollback", &StackCache::rollback)
      // Pages come as they are needed, and are no part of MLX's graph.
      .def("reserve", [](const StackCache&, int) {})
      .def("arrays", [](const StackCache&) { return std::vector<array>(); })
      .def("copy", &StackCache::copy, "length"_a = nb::none())
      .def("shared_blocks", &StackCache::shared_blocks, "writing"_a = false)
      .def("export_rows", &StackCache::export_rows)
      .def("export_rest", &StackCache::export_rest)
      .def("restore_rows", &StackCache::restore_rows)
      .def("restore_rest", &StackCache::restore_rest);
  nb::class_<FusedStack>(module, "FusedStack")
      .def(nb::new_([](const std::vector<BlockDescription>& blocks, Norm final_norm, int bits) {
        require(bits == 8 || bits == 16 || bits == 32, "keys and values of 8, 16 or 32 bits");
        return std::make_shared<FusedStack>(blocks, final_norm, Precision(bits));
      }))
      .def("new_cache",
           [](const FusedStack& stack) { return StackCache(stack.shared_from_this()); })
      .def("cache_bytes", &FusedStack::cache_bytes)
      .def("run", &FusedStack::run);
}

// See use_fast_blas in library.py.
#pragma GCC visibility push(default)
extern "C" {
void cblas_sgemm(int, int, int, int, int, int, float, const float*, int, const float*, int, float,
                 float*, int);
static decltype(cblas_sgemm)* sgemm;

void mtplx_forward_sgemm(decltype(sgemm) target) { sgemm = target; }

void cblas_sgemm(int order, int turn_a, int turn_b, int m, int n, int k, float alpha,
                 const float* a, int lda, const float* b, int ldb, float beta, float* c, int ldc) {
  sgemm(order, turn_a, turn_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}
}
#pragma GCC visibility pop
