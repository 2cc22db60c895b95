// A paged KV cache: where each batch's keys lie in a shared pool of pages.
#pragma once

#include "base/operand.h"

namespace fmha {

struct PageTable {
  const int* pages;  // [batch, entry]
  int entries, pool_pages;

  FMHA_CONSTEXPR PageTable of(int batch) const { return {pages + i64(batch) * entries, entries, pool_pages}; }

  // Clamped, so that any row and any page number give a row inside the pool.
  FMHA_CONSTEXPR int row_in_pool(int row, int page_size) const {
    const int entry = floor_div(row, page_size);
    const int page = clamp(load_operand(pages + least(entry, entries - 1)), 0, pool_pages - 1);
    return page * page_size + (row - entry * page_size);
  }
};

}  // namespace fmha
