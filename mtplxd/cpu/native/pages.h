// Where keys and values lie in the fused stack's pages.
#pragma once

#include <cstring>

#include "kernels.h"

namespace mtplx {

// A page is [attention block][keys, values][key head], and each of those is a slab of PAGE tokens.
// Attention describes a slab.
struct PageLayout {
  int blocks, key_heads, head_size;
  Precision precision;

  int slabs() const { return blocks * 2 * key_heads; }
  int slab(int block, bool values, int head) const {
    return (block * 2 + values) * key_heads + head;
  }
  int scales() const { return precision == Precision::int8 ? scale_count(head_size) : 0; }
  // Of one token in one slab: its channels, then their scales.
  size_t token_bytes() const { return head_size * int(precision) / 8 + scales() * sizeof(Scale); }
  size_t slab_bytes() const { return PAGE * token_bytes(); }
  size_t page_bytes() const { return slabs() * slab_bytes(); }

  void write(char* page, int slab, int place, const char* token) const {
    for_runs(slab, place, [&](size_t in_page, size_t in_token, size_t bytes) {
      std::memcpy(page + in_page, token + in_token, bytes);
    });
  }

  void read(const char* page, int slab, int place, char* token) const {
    for_runs(slab, place, [&](size_t in_page, size_t in_token, size_t bytes) {
      std::memcpy(token + in_token, page + in_page, bytes);
    });
  }

 private:
  template <class Copy>
  void for_runs(int slab, int place, const Copy& copy) const {
    if (precision == Precision::float32) return for_runs<4>(slab, place, copy);
    if (precision == Precision::float16) return for_runs<2>(slab, place, copy);
    for_runs<1>(slab, place, copy);
  }

  template <size_t ITEM, class Copy>
  void for_runs(int slab, int place, const Copy& copy) const {
    const size_t start = slab * slab_bytes(), size = head_size, row = size * ITEM;
    if (slab / key_heads % 2) {
      copy(start + place * row, 0, row);
    } else {
      const size_t first = start + place / TILE * TILE * row + place % TILE * ITEM;
      for (size_t i = 0; i < size; i++) copy(first + i * TILE * ITEM, i * ITEM, ITEM);
    }
    for (int i = 0; i < scales(); i++) {
      copy(start + PAGE * row + (i * PAGE + place) * sizeof(Scale), row + i * sizeof(Scale),
           sizeof(Scale));
    }
  }
};

}  // namespace mtplx
