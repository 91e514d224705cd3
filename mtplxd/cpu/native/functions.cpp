#include "functions.h"

#include <bit>
#include <cmath>
#include <numeric>

namespace mtplx {

static bool is_float(const array& x) { return x.dtype() == mx::float32 && x.ndim() && x.size(); }

static mx::Shape scales_shape(const array& x) {
  mx::Shape shape = x.shape();
  shape.back() = scale_count(shape.back());
  return shape;
}

array rms_norm(const array& x, const Optional& gain, float eps) {
  require(is_float(x) && (!gain || gain->shape() == mx::Shape{x.shape(-1)}),
          "a gain for each channel");
  std::vector<array> inputs{x};
  if (gain) inputs.push_back(floats(*gain));
  return operation(x.shape(), mx::float32, inputs, [eps](auto& device, Views& in, Views& out) {
    const size_t size = in[0].shape.back();
    const float *x = in[0].flat(), *gain = in.size() > 1 ? in[1].flat() : nullptr;
    device.for_rows(in[0].size / size, size, [&](int row) {
      device.kernels.rms_norm(x + row * size, gain, size, eps, out[0].flat() + row * size);
    });
  });
}

array layer_norm(const array& x, const array& gain, const array& bias, float eps) {
  require(is_float(x) && gain.shape() == mx::Shape{x.shape(-1)} && bias.shape() == gain.shape(),
          "a gain and a bias for each channel");
  Work work = [eps](auto& device, Views& in, Views& out) {
    const size_t size = in[0].shape.back();
    const float *x = in[0].flat(), *gain = in[1].flat(), *bias = in[2].flat();
    device.for_rows(in[0].size / size, size, [&](size_t row) {
      const float* from = x + row * size;
      const float mean = std::reduce(from, from + size) / size;
      float* to = out[0].flat() + row * size;
      for (size_t i = 0; i < size; i++) to[i] = from[i] - mean;
      device.kernels.rms_norm(to, gain, size, eps, to);
      for (size_t i = 0; i < size; i++) to[i] += bias[i];
    });
  };
  return operation(x.shape(), mx::float32, {x, floats(gain), floats(bias)}, work);
}

array activate(Activation kind, const array& x) {
  require(is_float(x), "float32");
  return operation(x.shape(), mx::float32, {x}, [kind](auto& device, Views& in, Views& out) {
    constexpr size_t SPAN = 4096;
    const float* x = in[0].flat();
    device.for_rows(divide_up(in[0].size, SPAN), SPAN, [&](int piece) {
      const size_t first = piece * SPAN;
      device.kernels.activate(kind, x + first, nullptr, std::min(SPAN, in[0].size - first),
                              out[0].flat() + first);
    });
  });
}

std::vector<array> softmax(const array& x) {
  require(is_float(x), "float32");
  mx::Shape totals = x.shape();
  totals.back() = 1;
  return operation({x.shape(), totals}, {mx::float32, mx::float32}, {x},
                   [](auto& device, Views& in, Views& out) {
                     const size_t size = in[0].shape.back();
                     const float* x = in[0].flat();
                     device.for_rows(out[1].size, size, [&](size_t row) {
                       out[1].flat()[row] =
                           device.kernels.softmax(x + row * size, size, out[0].flat() + row * size);
                     });
                   });
}

array rope(const array& x, const std::vector<float>& frequencies, bool interleaved,
           const array& offsets) {
  require(is_float(x) && x.ndim() >= 3 && 2 * frequencies.size() <= size_t(x.shape(-1)),
          "a pair of channels for each frequency");
  require(offsets.size() == 1 || offsets.size() == size_t(x.shape(0)), "an offset for each batch");
  const int positions = x.shape(-2), size = x.shape(-1);
  const std::vector<array> inputs{x, as(mx::int32, offsets)};
  return operation(x.shape(), mx::float32, inputs, [=](auto& device, Views& in, Views& out) {
    const Rope rope{frequencies, interleaved, 1};
    Rotation rotation(rope);
    for (int offset : std::span(in[1].flat<int>(), in[1].size)) {
      for (int step = 0; step < positions; step++) rotation.add_position(offset + step);
    }
    const size_t batch_rows = in[0].size / size / in[1].size;
    const float* x = in[0].flat();
    device.for_rows(in[0].size / size, size, [&](size_t row) {
      std::copy_n(x + row * size, size, out[0].flat() + row * size);
      rotation.apply(row / batch_rows * positions + row % positions, out[0].flat() + row * size);
    });
  });
}

array attend(const array& queries, const array& keys, const array& values, float scale,
             std::optional<int> window, const Optional& sinks, const std::vector<array>& scales,
             bool causal) {
  std::vector<array> inputs{queries, keys, values};
  for (const array& x : inputs) {
    require(x.size() && x.ndim() == 4 && x.shape(0) == 1 && x.shape(3) % TILE == 0,
            "one sequence of whole tiles");
  }
  auto fit = [](const array& x, const array& scales) {
    return x.dtype() == mx::int8 && scales.dtype() == mx::bfloat16 &&
           scales.shape() == scales_shape(x);
  };
  const bool scaled = scales.size() == 2 && fit(keys, scales[0]) && fit(values, scales[1]);
  const bool half = keys.dtype() == mx::float16 && values.dtype() == mx::float16;
  const bool plain = scales.empty() && (half || (is_float(keys) && is_float(values)));
  require(is_float(queries) && (scaled || plain), "float32, float16, or int8 with its scales");
  inputs.insert(inputs.end(), scales.begin(), scales.end());
  const int heads = queries.shape(1), rows = queries.shape(2), key_heads = keys.shape(1),
            length = keys.shape(2), reach = window.value_or(length);
  require(heads % key_heads == 0 && keys.shape(3) == queries.shape(3) &&
              values.shape(1) == key_heads && values.shape(2) == length && rows <= length &&
              reach > 0,
          "keys and values that fit the queries");
  require(!sinks || sinks->shape() == mx::Shape{heads}, "a sink for each head");
  const bool has_sinks = sinks.has_value();
  if (has_sinks) inputs.push_back(floats(*sinks));
  Work work = [=](auto& device, Views& in, Views& out) {
    for (View& view : in) view.rows();
    auto at = [](View& view, int head, int row) {
      return view.memory + (head * view.strides[1] + row * view.strides[2]) * view.item_size;
    };
    auto cached = [&](int index, int head) {
      Attention::Rows found{at(in[index], head, 0), nullptr, size_t(in[index].strides[2]), 0};
      if (!scaled) return found;
      found.scales = (const Scale*)at(in[index + 2], head, 0);
      found.scale_stride = in[index + 2].strides[2];
      return found;
    };
    const int heads_per_key = heads / key_heads;
    std::vector<QueryGroup> groups;
    add_query_groups(device, groups, 0, key_heads, rows * heads_per_key);
    device.pool.run(groups.size(), [&](int piece) {
      const QueryGroup& group = groups[piece];
      Attention job{};
      job.count = group.count, job.scale = scale;
      job.precision = scaled ? Precision::int8 : half ? Precision::float16 : Precision::float32;
      job.key_size = in[1].shape[3], job.value_size = in[2].shape[3];
      job.keys = cached(1, group.key_head), job.values = cached(2, group.key_head);
      job.scores = scratch<float>(size_t(job.count) * (length + TILE));
      for (int slot = 0; slot < job.count; slot++) {
        const int row = (group.first + slot) / heads_per_key;
        const int head = group.key_head * heads_per_key + (group.first + slot) % heads_per_key;
        job.queries[slot] = (float*)at(in[0], head, row);
        job.outputs[slot] = (float*)at(out[0], head, row);
        if (has_sinks) job.sinks[slot] = (const float*)in.back().memory + head;
        job.visible[slot] = length - rows + row + 1;
        job.hidden[slot] = std::max(0, job.visible[slot] - reach);
        if (!causal) job.visible[slot] = length;
      }
      device.kernels.attend(job);
    });
  };
  return operation({1, heads, rows, values.shape(3)}, mx::float32, inputs, work);
}

array attend_pages(const array& queries, const array& pages, int length, float scale) {
  require(is_float(queries) && queries.ndim() == 4 && queries.shape(0) == 1, "one sequence");
  const int heads = queries.shape(1), rows = queries.shape(2), size = queries.shape(3),
            count = divide_up(length, PAGE);
  require(is_float(pages) && size % TILE == 0 &&
              pages.shape() == mx::Shape{heads, count, 2, PAGE * size},
          "pages that fit the queries");
  Work work = [=](auto& device, Views& in, Views& out) {
    const size_t half = PAGE * size * sizeof(float);
    std::vector<char*> starts(size_t(heads) * count);
    for (size_t i = 0; i < starts.size(); i++) starts[i] = in[1].flat<char>() + 2 * i * half;
    const float* x = in[0].flat();
    std::vector<QueryGroup> groups;
    add_query_groups(device, groups, 0, heads, rows);
    device.pool.run(groups.size(), [&](int piece) {
      const QueryGroup& group = groups[piece];
      Attention job{};
      job.count = group.count, job.scale = scale, job.precision = Precision::float32;
      job.key_size = job.value_size = size, job.value_offset = half;
      job.pages = &starts[size_t(group.key_head) * count];
      job.scores = scratch<float>(size_t(job.count) * (length + TILE));
      for (int slot = 0; slot < job.count; slot++) {
        const size_t at = (size_t(group.key_head) * rows + group.first + slot) * size;
        job.queries[slot] = x + at, job.outputs[slot] = out[0].flat() + at;
        job.visible[slot] = length;
      }
      device.kernels.attend(job);
    });
  };
  return operation(queries.shape(), mx::float32, {queries, pages}, work);
}

array attend_within(const array& queries, const array& keys, const array& values,
                    const std::vector<int>& lengths) {
  const std::vector<array> inputs{queries, keys, values};
  require(std::ranges::all_of(inputs, is_float) && queries.ndim() == 3 &&
              keys.shape() == queries.shape() && values.shape() == queries.shape(),
          "float32 of one shape");
  std::vector<int64_t> starts{0};
  for (int length : lengths) starts.push_back(starts.back() + length);
  require(starts.back() == queries.shape(0) && std::ranges::min(lengths) > 0, "each text's rows");
  const size_t heads = queries.shape(1), size = queries.shape(2), width = heads * size,
               padded = divide_up(size, TILE) * TILE, half = PAGE * padded;
  Work work = [=](auto& device, Views& in, Views& out) {
    for (View& view : in) view.flat();
    device.pool.run(lengths.size() * heads, [&](size_t piece) {
      const int length = lengths[piece / heads], most = device.kernels.max_queries;
      const size_t first = starts[piece / heads] * width + piece % heads * size;
      // One head of one text goes into pages, where many queries are several times faster.
      std::vector<char*> pages(divide_up(length, PAGE));
      const size_t paged = pages.size() * 2 * half, own = 2 * most * padded;
      float* memory = scratch<float>(paged + own + size_t(most) * (length + TILE));
      std::fill_n(memory, paged + own, 0);
      for (size_t row = 0; row < size_t(length); row++) {
        float* page = memory + row / PAGE * 2 * half;
        float* to = page + row % PAGE / TILE * TILE * padded + row % TILE;
        const float* key = in[1].flat() + first + row * width;
        for (size_t i = 0; i < size; i++) to[i * TILE] = key[i];
        std::copy_n(in[2].flat() + first + row * width, size, page + half + row % PAGE * padded);
        pages[row / PAGE] = (char*)page;
      }
      Attention job{};
      job.key_size = job.value_size = padded, job.scale = 1 / std::sqrt(float(size));
      job.pages = pages.data(), job.value_offset = half * sizeof(float);
      job.precision = Precision::float32, job.scores = memory + paged + own;
      for (size_t row = 0; row < size_t(length); row += most) {
        job.count = std::min<int>(most, length - row);
        for (int slot = 0; slot < job.count; slot++) {
          float* query = memory + paged + 2 * slot * padded;
          std::copy_n(in[0].flat() + first + (row + slot) * width, size, query);
          job.queries[slot] = query, job.outputs[slot] = query + padded, job.visible[slot] = length;
        }
        device.kernels.attend(job);
        for (int slot = 0; slot < job.count; slot++) {
          std::copy_n(job.outputs[slot], size, out[0].flat() + first + (row + slot) * width);
        }
      }
    });
  };
  return operation(queries.shape(), mx::float32, inputs, work);
}

std::vector<array> to_int8(const array& x) {
  require(is_float(x) && x.shape(-1) % TILE == 0, "whole tiles of float32");
  Work work = [](auto& device, Views& in, Views& out) {
    const size_t size = in[0].shape.back();
    const float* x = in[0].flat();
    device.for_rows(in[0].size / size, size, [&](size_t row) {
      device.kernels.to_int8(x + row * size, size, out[0].flat<int8_t>() + row * size,
                             out[1].flat<Scale>() + row * scale_count(size));
    });
  };
  return operation({x.shape(), scales_shape(x)}, {mx::int8, mx::bfloat16}, {x}, work);
}

array depthwise_conv(const array& x, const array& taps) {
  require(is_float(x) && is_float(taps) && x.ndim() == 3 && x.shape(0) == 1 && taps.ndim() == 3 &&
              taps.shape() == mx::Shape{x.shape(2), taps.shape(1), 1} &&
              taps.shape(1) <= x.shape(1),
          "taps for each channel");
  const int width = taps.shape(1), rows = x.shape(1) - width + 1, channels = x.shape(2);
  Work work = [=](auto& device, Views& in, Views& out) {
    constexpr int SPAN = 512;
    const float *x = in[0].flat(), *taps = in[1].flat();
    device.pool.run(divide_up(channels, SPAN), [&](int piece) {
      const int first = piece * SPAN, count = std::min(SPAN, channels - first);
      for (int tap = 0; tap < width; tap++) {
        float weights[SPAN];
        for (int i = 0; i < count; i++) weights[i] = taps[(first + i) * width + tap];
        for (size_t row = 0; row < size_t(rows); row++) {
          const float* input = x + (row + tap) * channels + first;
          float* y = out[0].flat() + row * channels + first;
          for (int i = 0; i < count; i++) y[i] = (tap ? y[i] : 0) + input[i] * weights[i];
        }
      }
    });
  };
  return operation({1, rows, channels}, mx::float32, {x, taps}, work);
}

std::vector<array> gated_delta(const array& queries, const array& keys, const array& values,
                               const array& decay, const array& beta, const array& state) {
  const std::vector<array> inputs{queries, keys, values, decay, beta, state};
  require(std::ranges::all_of(inputs, is_float) && keys.ndim() == 4 && values.ndim() == 4,
          "float32");
  const int steps = keys.shape(1), key_heads = keys.shape(2), size = keys.shape(3);
  const int heads = values.shape(2), rows = values.shape(3);
  require(queries.shape() == keys.shape() && keys.shape(0) == 1 && heads % key_heads == 0 &&
              values.shape() == mx::Shape{1, steps, heads, rows} &&
              decay.shape() == mx::Shape{1, steps, heads} && beta.shape() == decay.shape() &&
              state.shape() == mx::Shape{1, heads, rows, size},
          "inputs that fit the state");
  return operation(
      {values.shape(), state.shape()}, {mx::float32, mx::float32}, inputs,
      [=](auto& device, Views& in, Views& out) {
        constexpr int SPAN = 32;  // rows of the state that stay in the first-level cache
        for (View& view : in) view.flat();
        const int spans = divide_up(rows, SPAN);
        device.pool.run(heads * spans, [&](int piece) {
          const size_t head = piece / spans, first = piece % spans * SPAN,
                       start = (head * rows + first) * size;
          for (size_t step = 0; step < size_t(steps); step++) {
            const size_t key = (step * key_heads + head / (heads / key_heads)) * size,
                         gate = step * heads + head;
            device.kernels.delta_step((step ? out[1] : in[5]).flat() + start, in[0].flat() + key,
                                      in[1].flat() + key, in[2].flat() + gate * rows + first,
                                      in[3].flat()[gate], in[4].flat()[gate],
                                      std::min<int>(SPAN, rows - first), size,
                                      out[1].flat() + start, out[0].flat() + gate * rows + first);
          }
        });
      });
}

std::vector<array> quantize(const array& weight, int group, int bits, bool fit) {
  const bool wide = weight.dtype() == mx::float32;
  require((wide || weight.dtype() == mx::bfloat16) && weight.ndim() >= 2 &&
              (bits == 4 || bits == 8) && (group == 32 || group == 64 || group == 128) &&
              weight.shape(-1) % group == 0,
          "whole groups of float32 or bfloat16");
  mx::Shape words = weight.shape(), groups = weight.shape();
  words.back() /= 32 / bits;
  groups.back() /= group;
  return operation(
      {words, groups, groups}, {mx::uint32, weight.dtype(), weight.dtype()}, {weight},
      [=](auto& device, Views& in, Views& out) {
        const char* weights = in[0].flat<char>();
        device.for_rows(out[1].size, group, [&](size_t index) {
          float widened[128], results[2];
          for (int i = 0; !wide && i < group; i++) {
            widened[i] =
                std::bit_cast<float>(uint32_t(((const uint16_t*)weights)[index * group + i]) << 16);
          }
          device.kernels.quantize(
              wide ? (const float*)weights + index * group : widened, group, bits, wide, fit,
              out[0].flat<uint32_t>() + index * (group * bits / 32), results, results + 1);
          for (int i = 0; i < 2; i++) {
            if (wide)
              out[1 + i].flat()[index] = results[i];
            else
              out[1 + i].flat<uint16_t>()[index] = std::bit_cast<uint32_t>(results[i]) >> 16;
          }
        });
      });
}

std::vector<array> sample_rows(const array& logits, const std::vector<SamplingArguments>& rows) {
  require(is_float(logits) && logits.ndim() == 2 && rows.size() == size_t(logits.shape(0)),
          "a key and filters for each row");
  Work work = [rows](auto& device, Views& in, Views& out) {
    const size_t size = in[0].shape[1];
    const float* logits = in[0].flat();
    device.for_rows(rows.size(), size, [&](int row) {
      const auto [key, temperature, top_k, top_p, min_p] = rows[row];
      const Pick pick =
          sample(device, logits + row * size, size, {key, temperature, top_k, top_p, min_p});
      out[0].flat<int32_t>()[row] = pick.token, out[1].flat()[row] = pick.margin;
    });
  };
  const mx::Shape shape{logits.shape(0)};
  return operation({shape, shape}, {mx::int32, mx::float32}, {logits}, work);
}

}  // namespace mtplx
