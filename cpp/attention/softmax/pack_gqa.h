// GQA packing: query heads that share a KV head go in one tile, which reads K and V once for all of them.
#pragma once

#include "tile/global.h"

namespace fmha {

// Each query has kHeads adjacent packed rows, one for each head.
template <int kHeads>
struct PackGqa {
  static FMHA_DEVICE int query(int packed_row) { return floor_div(packed_row, kHeads); }
  static FMHA_DEVICE u32 head(int packed_row) { return u32(packed_row) % kHeads; }

  // The packed rows of Q or O, with the interface of tile/global.h.
  template <class T, int kRowDim>
  struct Rows {
    using Value = T;
    static constexpr int kDim = kRowDim;

    GlobalRows<T, kDim> first_head;
    int head_stride, first;

    FMHA_DEVICE Rows from(int row) const { return {first_head, head_stride, first + row}; }
    FMHA_DEVICE bool has(int row) const { return first_head.has(query(first + row)); }
    FMHA_DEVICE T* at(int row) const {
      return first_head.at(query(first + row)) + i64(head(first + row)) * head_stride * kDim;
    }
  };

  template <class T, int kDim>
  static FMHA_DEVICE auto rows(GlobalRows<T, kDim> first_head, int head_stride) {
    if constexpr (kHeads == 1) {
      return first_head;
    } else {
      return Rows<T, kDim>{first_head, head_stride, 0};
    }
  }
};

}  // namespace fmha
