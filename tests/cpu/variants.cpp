// Every kernel of one variant against plain double-precision arithmetic, with no MLX and no Python,
// so that it can run under an emulator. See .ci/emulated.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

#include "ops.h"
#include "pages.h"

using namespace mtplx;
using Row = std::vector<float>;

static std::mt19937 generator(1);
static int passed, failed;

static Row normal(size_t size, float spread = 1) {
  Row row(size);
  for (float& x : row) x = std::normal_distribution<float>(0, spread)(generator);
  return row;
}

static void check(const char* what, bool holds) {
  holds ? passed++ : (failed++, std::printf("wrong: %s\n", what));
}

static void check(const char* what, const Row& found, const Row& expected, float tolerance) {
  bool close = found.size() == expected.size();
  for (size_t i = 0; close && i < found.size(); i++) {
    close = std::abs(found[i] - expected[i]) <= tolerance;
  }
  check(what, close);
}

static void products(const Device& device, int bits, int group, int inputs) {
  const int outputs = 2 * TILE, rows = 13, lines = group * bits / 32;
  const Row weights = normal(outputs * inputs, 1 / std::sqrt(inputs)), x = normal(rows * inputs);
  Matrix matrix{};
  matrix.inputs = inputs, matrix.outputs = outputs, matrix.bits = bits, matrix.group = group;
  matrix.wide_scales = true, matrix.stride = outputs;
  matrix.tile_words = (bits == 32 ? inputs : inputs / group * (lines + 2)) * TILE;
  std::vector<uint32_t> words(2 * matrix.tile_words);
  matrix.words = words.data();
  for (int output = 0; output < outputs; output++) {
    uint32_t* to = &words[output / TILE * matrix.tile_words + output % TILE];
    for (int first = 0; first < inputs; first += group) {
      uint32_t packed[130];
      const float* from = &weights[output * inputs + first];
      float ends[2];
      if (bits == 32) {
        std::memcpy(packed, from, 4 * group);
      } else {
        device.kernels.quantize(from, group, bits, true, true, packed, ends, ends + 1);
        std::memcpy(packed + lines, ends, sizeof ends);
      }
      for (int i = 0; i < (bits == 32 ? lines : lines + 2); i++, to += TILE) *to = packed[i];
    }
  }

  Row stored(weights.size()), expected(rows * outputs), found(expected.size()), alone(found.size());
  for (int output = 0; output < outputs; output++)
    read_row(matrix, output, &stored[output * inputs]);
  const bool is_wide = inputs >= 512;  // and so may take 8-bit inputs
  if (!is_wide) check("quantize", stored, weights, 8 / std::sqrt(inputs) / std::pow(2, bits));
  for (int i = 0; i < rows * outputs; i++) {
    double sum = 0;
    for (int k = 0; k < inputs; k++)
      sum += double(x[i / outputs * inputs + k]) * stored[i % outputs * inputs + k];
    expected[i] = sum;
  }
  for (int row = 0; row < rows; row++)
    matmul(device, matrix, &x[row * inputs], 1, &alone[row * outputs]);
  check("matmul", alone, expected, is_wide ? 4e-2 : 2e-4);
  for (int count = 2; count <= rows; count++) {
    matmul(device, matrix, x.data(), count, found.data());
    check("a row's bits in company",
          std::equal(&found[0], &found[count * outputs - 1] + 1, &alone[0]));
  }
}

static void attention(const Kernels& kernels, Precision precision, bool paged) {
  const int size = 48, length = 100, count = kernels.max_queries;
  const Row keys = normal(length * size), values = normal(length * size),
            queries = normal(count * size);
  const PageLayout layout{1, 1, size, precision};
  const size_t bytes = layout.token_bytes();
  std::vector<char> memory(2 * layout.page_bytes()), rows(2 * length * bytes);
  char* pages[] = {&memory[layout.page_bytes()], &memory[0]};
  Attention job{};
  for (int slab : {0, 1}) {
    char* first = &rows[slab * length * bytes];
    for (int position = 0; position < length; position++) {
      const float* x = &(slab ? values : keys)[position * size];
      char* token = first + position * bytes;
      if (precision == Precision::float32) std::memcpy(token, x, bytes);
      if (precision == Precision::float16) kernels.to_half(x, size, (uint16_t*)token);
      if (layout.scales()) kernels.to_int8(x, size, (int8_t*)token, (Scale*)(token + size));
      layout.write(pages[position / PAGE], slab, position % PAGE, token);
    }
    (slab ? job.values : job.keys) = {first, (Scale*)(first + size), bytes * 8 / int(precision),
                                      bytes / sizeof(Scale)};
  }

  Row found(count * size), expected(count * size), scores(count * (length + TILE));
  job.count = count, job.scale = 0.2, job.precision = precision, job.scores = scores.data();
  job.key_size = job.value_size = size;
  job.pages = paged ? pages : nullptr, job.value_offset = layout.slab_bytes();
  for (int q = 0; q < count; q++) {
    job.queries[q] = &queries[q * size], job.outputs[q] = &found[q * size];
    job.hidden[q] = 3 * q, job.visible[q] = length - 11 * q;
    double total = 0;
    for (int position = job.hidden[q]; position < job.visible[q]; position++) {
      double score = 0;
      for (int i = 0; i < size; i++) score += queries[q * size + i] * keys[position * size + i];
      total += score = std::exp(score * job.scale);
      for (int i = 0; i < size; i++) expected[q * size + i] += score * values[position * size + i];
    }
    for (int i = 0; i < size; i++) expected[q * size + i] /= total;
  }
  kernels.attend(job);
  check("attention", found, expected,
        layout.scales()                   ? 2e-2
        : precision == Precision::float16 ? 3e-3
                                          : 1e-5);
}

static void by_row(const Kernels& kernels) {
  const int size = 77;
  const Row x = normal(size, 3), gain = normal(size);
  Row found(size), expected(size);
  auto expect = [&](const char* what, auto formula) {
    for (int i = 0; i < size; i++) expected[i] = formula(double(x[i]), gain[i]);
    check(what, found, expected, 2e-5);
  };
  double squares = 0, total = 0;
  for (float each : x) squares += each * each, total += std::exp(each);
  kernels.rms_norm(x.data(), gain.data(), size, 0.1, found.data());
  expect("rms_norm",
         [&](double x, float gain) { return x * gain / std::sqrt(squares / size + 0.1); });
  kernels.activate(Activation::silu, x.data(), gain.data(), size, found.data());
  expect("silu", [](double x, float gain) { return gain * x / (1 + std::exp(-x)); });
  kernels.activate(Activation::gelu, x.data(), nullptr, size, found.data());
  expect("gelu", [](double x, float) {
    return x / 2 * (1 + std::tanh(0.79788456 * (x + 0.044715 * x * x * x)));
  });
  check("log-sum-exp",
        std::abs(kernels.softmax(x.data(), size, found.data()) - std::log(total)) < 1e-5);
  expect("softmax", [&](double x, float) { return std::exp(x) / total; });
  kernels.multiply_add(x.data(), gain.data(), size, true, found.data());
  expect("multiply_add", [&](double x, float gain) { return std::exp(x) / total + x * gain; });
}

static void delta_rule(const Kernels& kernels) {
  const int rows = 7, size = 22;
  const Row state = normal(rows * size), query = normal(size), key = normal(size, 0.2),
            values = normal(rows);
  Row next(state.size()), out(rows), expected_next(state.size()), expected(rows);
  for (int row = 0; row < rows; row++) {
    double recalled = 0;
    for (int i = 0; i < size; i++) recalled += 0.9 * state[row * size + i] * key[i];
    for (int i = 0; i < size; i++) {
      expected_next[row * size + i] =
          0.9 * state[row * size + i] + key[i] * (values[row] - recalled) * 0.4;
      expected[row] += expected_next[row * size + i] * query[i];
    }
  }
  kernels.delta_step(state.data(), query.data(), key.data(), values.data(), 0.9, 0.4, rows, size,
                     next.data(), out.data());
  check("delta state", next, expected_next, 1e-5), check("delta output", out, expected, 1e-5);
}

static void sampling(const Device& device) {
  auto mix = [](uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352d, x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
  };
  for (uint32_t key = 0; key < 40; key++) {
    const Row logits = normal(1003, 2);
    const float temperature = key % 2 * 0.7;
    Row scores = logits;
    for (size_t i = 0; temperature && i < scores.size(); i++) {
      const double uniform = ((mix(mix(i + 0x9e3779b9) ^ key) >> 9) + 0.5) / (1 << 23);
      scores[i] = logits[i] / temperature - std::log(-std::log(uniform));
    }
    const Pick pick = sample(device, logits.data(), logits.size(), {key, temperature, 0, 1, 0});
    check("the pick", pick.token == std::ranges::max_element(scores) - scores.begin());
    std::ranges::sort(scores, std::greater());
    check("its margin",
          std::abs(pick.margin - std::min(scores[0] - scores[1], MOST_MARGIN)) < 1e-3);
  }
}

int main() {
  Pool pool(2);
  const Device device{VARIANT, pool};
  for (int bits : {4, 8, 32}) {
    for (int group : {32, 64, 128}) products(device, bits, group, 384);
  }
  for (auto precision : {Precision::float32, Precision::float16, Precision::int8}) {
    for (bool paged : {false, true}) attention(VARIANT, precision, paged);
  }
  by_row(VARIANT), delta_rule(VARIANT), sampling(device);
  for (int bits : {4, 8}) {
    for (int group : {32, 64, 128}) products(device, bits, group, 640);
  }
  std::printf("%s kernels: %d checks right, %d wrong\n", VARIANT.name, passed, failed);
  return failed > 0;
}
