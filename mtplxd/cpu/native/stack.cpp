#include "stack.h"

namespace mtplx {
namespace {

Buffer zeros(size_t bytes) {
  Buffer buffer = allocate(bytes);
  std::memset(memory(buffer), 0, bytes);
  return buffer;
}

}  // namespace

Buffer allocate(size_t bytes) {
  auto buffer = std::make_shared<mx::array::Data>(mx::allocator::malloc(bytes));
  if (!buffer->buffer().raw_ptr()) throw std::bad_alloc();
  return buffer;
}

StackCache::StackCache(std::shared_ptr<const FusedStack> stack) : stack_(std::move(stack)) {
  if (!stack_->delta_blocks_) return;
  state_ = std::make_shared<Buffer>(zeros(stack_->state_bytes()));
  tape_rows_ = stack_->stack_.delta.taps - 1;
  tape_ = zeros(stack_->tape_bytes(tape_rows_));
}

size_t StackCache::nbytes() const {
  return pages_.size() * stack_->page_bytes() + stack_->state_bytes() +
         stack_->tape_bytes(tape_rows_);
}

void StackCache::rollback(int rows) {
  require(rows >= 0 && rows <= (state_ ? taped_ - kept_ : offset), "rows that can be taken back");
  offset -= rows;
  if (state_) kept_ = taped_ -= rows;
}

StackCache StackCache::copy(std::optional<int> length) const {
  StackCache twin = *this;
  twin.offset = length.value_or(offset);
  require(twin.offset == offset || (is_trimmable() && twin.offset >= 0 && twin.offset < offset),
          "a length to which this cache can be trimmed");
  twin.pages_.resize(divide_up(twin.offset, PAGE));
  return twin;
}

std::unordered_map<uintptr_t, size_t> StackCache::shared_blocks(bool writing) const {
  std::unordered_map<uintptr_t, size_t> blocks;
  for (size_t index = 0; index < (writing ? offset / PAGE : pages_.size()); index++) {
    blocks[uintptr_t(pages_[index].get())] = stack_->page_bytes();
  }
  return blocks;
}

Buffer StackCache::own_pages(int end) {
  Buffer shared;
  for (int index = offset / PAGE; index < divide_up(end, PAGE); index++) {
    const bool is_new = size_t(index) == pages_.size();
    if (!is_new && pages_[index].use_count() == 1) continue;
    auto own = std::make_shared<Buffer>(allocate(stack_->page_bytes()));
    if (is_new) pages_.emplace_back();
    if (index * PAGE < offset) shared = *pages_[index];
    pages_[index] = own;
  }
  return shared;
}

std::vector<Buffer> StackCache::pages_between(int start, int stop) const {
  std::vector<Buffer> pages;
  for (int index = start / PAGE; index < divide_up(stop, PAGE); index++) {
    pages.push_back(*pages_[index]);
  }
  return pages;
}

FusedStack::FusedStack(const std::vector<BlockDescription>& blocks, const Norm& final_norm,
                       Precision precision)
    : stack_{} {
  const size_t width = final_norm.gain.size();
  auto fits = [](const Norm& norm, size_t size) { return norm.gain.size() == size; };
  int attention_blocks = 0;
  for (const BlockDescription& given : blocks) {
    Block& block = stack_.blocks.emplace_back(given);
    require(std::ranges::all_of(given.weights, [](auto& each) { return each.size() && each[0]; }),
            "four projections a block");
    require(fits(block.before_mixer, width) && fits(block.before_mlp, width), "two norms a block");
    const int mlp = given.weights[3][0]->matrices[0].inputs;
    block.gate_up = adopt(given.weights[2], width, 2 * mlp);
    block.down = adopt(given.weights[3], mlp, width);
    int projected, mixed;
    if (block.is_delta()) {
      const DeltaShape& delta = block.delta;
      require(!delta_blocks_ || delta == stack_.delta, "delta blocks of one shape");
      require(delta.key_heads > 0 && delta.heads > 0 && delta.heads % delta.key_heads == 0 &&
                  delta.key_size > 0 && delta.value_size > 0 && delta.taps > 1 &&
                  block.taps.size() == size_t(delta.taps) * delta.channels() &&
                  block.decay_rate.size() == size_t(delta.heads) &&
                  block.decay_bias.size() == size_t(delta.heads),
              "taps for each channel, and a decay for each head");
      require(fits(block.query_norm, delta.key_size) && fits(block.key_norm, delta.key_size) &&
                  fits(block.output_norm, delta.value_size),
              "a gain for each channel");
      mixed = delta.heads * delta.value_size, projected = delta.tape_width() + mixed;
      stack_.delta = delta, block.slot = delta_blocks_++;
    } else {
      const AttentionShape& shape = block.attention;
      const int size = shape.head_size;
      require(!attention_blocks || shape == stack_.attention, "attention blocks of one shape");
      require(size > 0 && size % TILE == 0 && shape.key_heads > 0 && shape.heads > 0 &&
                  shape.heads % shape.key_heads == 0 &&
                  2 * block.rope.frequencies.size() <= size_t(size),
              "whole groups of heads whose size is a multiple of 16");
      for (const Norm* norm : {&block.query_norm, &block.key_norm}) {
        require(fits(*norm, size) || fits(*norm, 0), "a gain for each channel");
      }
      mixed = shape.heads * size;
      projected = mixed * (shape.gated ? 2 : 1) + 2 * shape.key_heads * size;
      block.rope_index = std::ranges::find(stack_.ropes, block.rope) - stack_.ropes.begin();
      if (size_t(block.rope_index) == stack_.ropes.size()) stack_.ropes.push_back(block.rope);
      stack_.attention = shape, block.slot = attention_blocks++;
    }
    block.input = adopt(given.weights[0], width, projected);
    block.output = adopt(given.weights[1], mixed, width);
  }
  require(attention_blocks > 0, "a block with attention");
  stack_.final_norm = final_norm;
  stack_.pages = {attention_blocks, stack_.attention.key_heads, stack_.attention.head_size,
                  precision};
}

Projection FusedStack::adopt(const std::vector<std::shared_ptr<Weights>>& group, size_t inputs,
                             size_t outputs) {
  Projection projection{{}, int(inputs), 0};
  for (const auto& weights : group) {
    require(weights && weights->matrices.size() == 1, "one matrix for each layer");
    Matrix& matrix = projection.matrices.emplace_back(weights->matrices[0]);
    const Matrix& first = projection.matrices[0];
    require(matrix.bits == first.bits && matrix.group == first.group,
            "one packing for the matrices that share an input");
    require(size_t(matrix.inputs) == inputs, "matrices that fit together");
    matrix.stride = outputs, projection.outputs += matrix.outputs;
    weights_.push_back(weights);
  }
  require(size_t(projection.outputs) == outputs, "matrices that fit together");
  return projection;
}

size_t FusedStack::state_bytes() const {
  return delta_blocks_ * stack_.delta.state_size() * sizeof(float);
}

size_t FusedStack::tape_bytes(int rows) const {
  return sizeof(float) * delta_blocks_ * rows * stack_.delta.tape_width();
}

size_t FusedStack::cache_bytes(size_t tokens, int round_rows) const {
  return (divide_up(tokens, PAGE) + 1) * page_bytes() + state_bytes() +
         2 * tape_bytes(stack_.delta.taps - 1 + round_rows);
}

mx::array FusedStack::run(const mx::array& x, const std::vector<int>& positions,
                          const std::vector<float>& angles,
                          const std::vector<SpanArguments>& arguments,
                          const std::vector<int>& aux_layers, bool wants_hidden) const {
  for (int layer : aux_layers)
    require(layer >= -1 && layer < int(stack_.blocks.size()), "a block for each layer to capture");
  int64_t total = 0;
  for (const auto& [cache, rows, reversible] : arguments) {
    auto same = [&](auto& other) { return std::get<0>(other) == cache; };
    require(cache && cache->stack_.get() == this && rows > 0 &&
                std::ranges::count_if(arguments, same) == 1,
            "rows for each cache, once");
    total += rows;
  }
  require(total && x.ndim() == 2 && x.shape(0) == total && positions.size() == size_t(total) &&
              size_t(x.shape(1)) == stack_.final_norm.gain.size(),
          "rows as wide as the model, and a position for each");
  for (const Rope& rope : stack_.ropes) {
    const size_t pairs = rope.frequencies.size();
    require(angles.empty() || !pairs || angles.size() == pairs * total, "an angle for each pair");
  }

  struct Job {
    std::vector<Span> spans;
    std::vector<Buffer> held;
    std::vector<std::pair<const char*, char*>> page_copies;
  };
  auto job = std::make_shared<Job>();
  // Spans run side by side, so a state that one of them reads counts as shared for the later ones.
  std::vector<SharedBuffer> read_states;
  auto hold = [&](const Buffer& buffer) { return memory(job->held.emplace_back(buffer)); };
  for (const auto& [cache, rows, reversible] : arguments) {
    Span& span = job->spans.emplace_back(Span{rows, cache->offset});
    const Buffer shared = cache->own_pages(cache->offset + rows);
    for (const Buffer& page : cache->pages_between(0, cache->offset + rows)) {
      span.pages.push_back(hold(page));
    }
    if (shared) job->page_copies.emplace_back(hold(shared), span.pages[cache->offset / PAGE]);
    cache->offset += rows;
    if (!cache->state_) continue;

    span.tape_rows = cache->tape_rows_, span.taped = cache->taped_;
    span.settled = reversible ? cache->kept_ : cache->taped_ + rows;
    span.state = (float*)hold(*cache->state_);
    if (span.settled && cache->state_.use_count() > 1) {
      read_states.push_back(cache->state_);
      cache->state_ = std::make_shared<Buffer>(allocate(state_bytes()));
    }
    span.next_state = (float*)hold(*cache->state_);
    span.tape = (float*)hold(cache->tape_);
    const int taped = cache->taped_ + rows - span.settled;
    cache->tape_ = allocate(tape_bytes(stack_.delta.taps - 1 + taped));
    cache->tape_rows_ = stack_.delta.taps - 1 + taped, cache->taped_ = taped, cache->kept_ = 0;
    span.next_tape = (float*)hold(cache->tape_);
  }

  Work work = [=, owner = shared_from_this()](auto& device, Views& in, Views& out) {
    // Whatever happens, the memory is let go here: MLX keeps the operation for longer.
    const Job taken = std::move(*job);
    for (auto [from, to] : taken.page_copies) std::memcpy(to, from, owner->page_bytes());
    run_stack(device, owner->stack_, taken.spans, in[0].flat(), positions, angles, aux_layers,
              wants_hidden ? out[0].flat() : nullptr);
  };
  const mx::Shape shape{x.shape(0), x.shape(1) * int(1 + aux_layers.size())};
  return operation(wants_hidden ? shape : mx::Shape{1}, mx::float32, {floats(x)}, work);
}

}  // namespace mtplx
