// How a call stores Q, K, V, O and their gradients. Handlers and kernels see each as [..., row, head,
// column], with strides. The LSE and the other operands have only the layout of their table.
#pragma once

#include "host/call.h"

namespace fmha {

// Attributes, which a call with the default layout leaves out.
struct HeadLayout {
  bool heads_first;  // They are stored as [..., head, row, column].
  // Unless it is zero, the operands query, key and value are each the same array, which has the heads of all
  // three in that order.
  int64_t qkv_key_heads;
  FMHA_FIELDS(HeadLayout, heads_first, qkv_key_heads);

  enum Part { kWhole, kQuery, kKey, kValue };

  // Turns an array as it is stored into a view of that part.
  void select(Array& array, Part part) const {
    if (!array.present()) return;
    if (heads_first) array.swap_rows_and_heads();
    if (!qkv_key_heads || part == kWhole) return;
    const i64 query_heads = array.last(2) - 2 * qkv_key_heads;
    require(qkv_key_heads > 0 && query_heads > 0, "qkv must have heads for the query, the key and the value");
    if (part == kQuery) return array.keep_heads(0, query_heads);
    array.keep_heads(query_heads + (part == kValue) * qkv_key_heads, qkv_key_heads);
  }
};

}  // namespace fmha
