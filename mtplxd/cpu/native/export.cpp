// A fused stack's cache as plain arrays, and back.
#include <utility>

#include "mlx/transforms.h"
#include "stack.h"

namespace mtplx {
namespace {

// The caches are no part of MLX's graph, so each operation is queued at once, in order.
std::vector<mx::array> queued(std::vector<mx::array> arrays) {
  mx::async_eval(arrays);
  return arrays;
}

// Calls move(page, slab, place, token) for rows [token][slab][bytes] that begin at place `first`.
template <class Move>
void for_tokens(const Device& device, const PageLayout& layout, const std::vector<Buffer>& pages,
                int first, View& rows, const Move& move) {
  char* tokens = rows.flat<char>();
  const int slabs = layout.slabs(), end = first + rows.shape[0];
  device.pool.run(pages.size() * slabs, [&](int piece) {
    const int index = piece / slabs, slab = piece % slabs;
    char* page = memory(pages[index]);
    for (int at = std::max(first, index * PAGE); at < std::min(end, (index + 1) * PAGE); at++) {
      move(page, slab, at % PAGE,
           tokens + (size_t(at - first) * slabs + slab) * layout.token_bytes());
    }
  });
}

}  // namespace

std::vector<mx::array> StackCache::export_rows(int start, int stop) const {
  require(0 <= start && start <= stop && stop <= offset, "tokens that this cache holds");
  if (start == stop) return {};
  const PageLayout layout = stack_->stack_.pages;
  auto pages = std::make_shared<std::vector<Buffer>>(pages_between(start, stop));
  Work work = [=](auto& device, Views&, Views& out) {
    for_tokens(device, layout, std::exchange(*pages, {}), start % PAGE, out[0],
               [&](auto... where) { layout.read(where...); });
  };
  const mx::Shape shape{stop - start, layout.slabs(), int(layout.token_bytes())};
  return queued({operation(shape, mx::uint8, {}, work)});
}

void StackCache::restore_rows(const std::vector<mx::array>& arrays) {
  if (arrays.empty()) return;
  const PageLayout layout = stack_->stack_.pages;
  const mx::array& rows = arrays[0];
  require(arrays.size() == 1 && rows.dtype() == mx::uint8 && rows.ndim() == 3 &&
              rows.shape() == mx::Shape{rows.shape(0), layout.slabs(), int(layout.token_bytes())},
          "rows that this model exported");
  if (!rows.size()) return;
  const int start = offset, stop = offset + rows.shape(0);
  const Buffer shared = own_pages(stop);
  auto held =
      std::make_shared<std::pair<Buffer, std::vector<Buffer>>>(shared, pages_between(start, stop));
  offset = stop;
  Work work = [=](auto& device, Views& in, Views&) {
    const auto [shared, pages] = std::move(*held);
    if (shared) std::memcpy(memory(pages[0]), memory(shared), layout.page_bytes());
    for_tokens(device, layout, pages, start % PAGE, in[0],
               [&](auto... where) { layout.write(where...); });
  };
  queued({operation(mx::Shape{1}, mx::uint8, {rows}, work)});
}

std::vector<mx::array> StackCache::export_rest() const {
  if (!state_) return {};
  const DeltaShape& delta = stack_->stack_.delta;
  const int blocks = stack_->delta_blocks_, rows = delta.taps - 1 + taped_;
  const size_t stride = size_t(tape_rows_) * delta.tape_width();
  auto held = std::make_shared<std::pair<Buffer, Buffer>>(*state_, tape_);
  Work work = [=](auto&, Views&, Views& out) {
    const auto [state, tape] = std::move(*held);
    std::copy_n((const float*)memory(state), out[0].size, out[0].flat());
    const size_t size = out[1].size / blocks;
    for (int block = 0; block < blocks; block++) {
      std::copy_n((const float*)memory(tape) + block * stride, size, out[1].flat() + block * size);
    }
  };
  return queued(operation(
      {{blocks, delta.heads, delta.value_size, delta.key_size}, {blocks, rows, delta.tape_width()}},
      {mx::float32, mx::float32}, {}, work));
}

void StackCache::restore_rest(const std::vector<mx::array>& arrays, int length) {
  require(length == offset && arrays.size() == (state_ ? 2 : 0),
          "all the rows, and then the states that this model exported");
  if (!state_) return;
  const DeltaShape& delta = stack_->stack_.delta;
  const mx::array &state = arrays[0], &tape = arrays[1];
  const int blocks = stack_->delta_blocks_, rows = tape.ndim() == 3 ? tape.shape(1) : 0;
  const int taped = rows - (delta.taps - 1);
  require(state.dtype() == mx::float32 && tape.dtype() == mx::float32 && taped >= 0 &&
              taped <= length && tape.shape() == mx::Shape{blocks, rows, delta.tape_width()} &&
              state.shape() == mx::Shape{blocks, delta.heads, delta.value_size, delta.key_size},
          "the states that this model exported");
  auto held = std::make_shared<std::pair<Buffer, Buffer>>(allocate(state.nbytes()),
                                                          allocate(tape.nbytes()));
  state_ = std::make_shared<Buffer>(held->first), tape_ = held->second;
  tape_rows_ = rows, kept_ = taped_ = taped;
  Work work = [=](auto&, Views& in, Views&) {
    const auto [state, tape] = std::move(*held);
    std::copy_n(in[0].flat(), in[0].size, (float*)memory(state));
    std::copy_n(in[1].flat(), in[1].size, (float*)memory(tape));
  };
  queued({operation(mx::Shape{1}, mx::uint8, arrays, work)});
}

}  // namespace mtplx
