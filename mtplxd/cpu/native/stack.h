// The fused stack and its caches, as Python sees them.
#pragma once

#include <unordered_map>

#include "blocks.h"
#include "weights.h"

namespace mtplx {

using Buffer = std::shared_ptr<mx::array::Data>;
// Caches share these, and copy one before they write to it. Queued work holds the Buffer alone, so
// the outer count is that of the caches.
using SharedBuffer = std::shared_ptr<Buffer>;

Buffer allocate(size_t bytes);
inline char* memory(const Buffer& buffer) { return (char*)buffer->buffer().raw_ptr(); }

class FusedStack;

// What a stack remembers of one sequence. See Span.
class StackCache {
 public:
  explicit StackCache(std::shared_ptr<const FusedStack> stack);

  size_t nbytes() const;
  bool is_trimmable() const { return !state_; }
  // Drops the last rows of the reversible passes since the last call, and settles the rest.
  void rollback(int rows);
  StackCache copy(std::optional<int> length) const;
  std::unordered_map<uintptr_t, size_t> shared_blocks(bool writing) const;

  // See Cache in models/protocols.py. Rows are [token][slab][bytes]; the rest is states and tape.
  std::vector<mx::array> export_rows(int start, int stop) const;
  std::vector<mx::array> export_rest() const;
  void restore_rows(const std::vector<mx::array>&);
  void restore_rest(const std::vector<mx::array>&, int length);

  int offset = 0;

 private:
  friend class FusedStack;
  // Makes the pages from `offset` up to `end` this cache's alone. If the first has tokens and was
  // shared, returns the shared one, which the caller must copy.
  Buffer own_pages(int end);
  std::vector<Buffer> pages_between(int start, int stop) const;

  std::shared_ptr<const FusedStack> stack_;
  std::vector<SharedBuffer> pages_;
  SharedBuffer state_;
  Buffer tape_;
  int tape_rows_ = 0, taped_ = 0, kept_ = 0;
};

// A block as Python describes it, with the weights of its four projections.
struct BlockDescription : Block {
  std::array<std::vector<std::shared_ptr<Weights>>, 4> weights;
};
// A cache, its rows in the pass, and whether they may be rolled back.
using SpanArguments = std::tuple<StackCache*, int, bool>;

class FusedStack : public std::enable_shared_from_this<FusedStack> {
 public:
  FusedStack(const std::vector<BlockDescription>&, const Norm& final_norm, Precision);

  // The hidden states and the auxiliary ones, or a placeholder if they are not wanted. The caches
  // are no part of MLX's graph, so the caller must queue each result before it starts another pass.
  mx::array run(const mx::array& x, const std::vector<int>& positions,
                const std::vector<float>& angles, const std::vector<SpanArguments>&,
                const std::vector<int>& aux_layers, bool wants_hidden) const;
  // The most that a cache of this many tokens takes, with room for a page or a tape in transit.
  size_t cache_bytes(size_t tokens, int round_rows) const;

 private:
  friend class StackCache;
  Projection adopt(const std::vector<std::shared_ptr<Weights>>&, size_t inputs, size_t outputs);
  size_t page_bytes() const { return stack_.pages.page_bytes(); }
  size_t state_bytes() const;
  size_t tape_bytes(int rows) const;

  Stack stack_;
  int delta_blocks_ = 0;
  std::vector<std::shared_ptr<Weights>> weights_;
};

}  // namespace mtplx
