// The operands and attributes of attention's custom calls. Python builds its calls, and its rules for
// batching and sharding, from these tables.
#pragma once

#include "host/call.h"

namespace fmha {

constexpr Operand table_operand(const char* name) { return {name, "?", "any", false, true, false, "tables"}; }
constexpr Operand bias_operand(const char* name, const char* announced_by) {
  return {name, "nts", "any", false, true, false, announced_by};
}

// T queries and S keys; N query heads and K key heads; head dims H and V. R is S, or the rows of a page pool.
// Q, K, V and O may be stored in other ways; see HeadLayout. With the attribute `value_dim`, the key
// and the value are one latent pool, whose first so many columns are the values.
inline constexpr Operand kAttentionOperands[] = {
    {.name = "query", .axes = "TNH", .dtype = "first", .required = true, .broadcasts = true},
    {.name = "key", .axes = "RKH", .dtype = "any", .required = true, .broadcasts = true},
    {.name = "value", .axes = "RKV", .dtype = "any", .required = true, .broadcasts = true},
    {"bounds", "3", "int32"},  // The query length, the key length and the query offset.
    {"query_segments", "T", "int32"},
    {"key_segments", "S", "int32"},
    {.name = "mask", .axes = "nts", .dtype = "bool", .broadcasts = true},
    bias_operand("bias", nullptr),
    {"slopes", "N", "float32"},
    {"sinks", "N", "float32"},
    {"seeds", "n2", "uint32"},  // Philox's key for each head's dropout.
    {"page_table", "?", "int32"},
    {"origins", "N3", "int32"},  // A head's batch, head and first key, as the user's functions count them.

    // The output is the one before dropout's scale. An absent d_lse stands for zeros.
    {.name = "output",
     .axes = "TNV",
     .dtype = "first",
     .required = true,
     .broadcasts = true,
     .backward_only = true},
    {.name = "lse", .axes = "TN", .dtype = "float32", .required = true, .backward_only = true},
    {.name = "lse_lo", .axes = "TN", .dtype = "float32", .backward_only = true},
    {.name = "d_output",
     .axes = "TNV",
     .dtype = "first",
     .required = true,
     .broadcasts = true,
     .backward_only = true},
    {.name = "d_lse", .axes = "TN", .dtype = "float32", .backward_only = true},

    // What score_mod and mask_mod close over, each flattened.
    table_operand("table0"),
    table_operand("table1"),
    table_operand("table2"),
    table_operand("table3"),
    table_operand("table4"),
    table_operand("table5"),
    table_operand("table6"),
    table_operand("table7"),

    {.name = "scale", .axes = "", .dtype = "float32", .announced_by = "has_scales"},  // If it is traced.
    {.name = "key_center", .axes = "1KH", .dtype = "first", .announced_by = "has_key_centers"},
    {.name = "key_flags", .axes = "1K1", .dtype = "uint8", .announced_by = "has_key_flags"},
    // A traced window's left and right sides. It narrows that of the attributes.
    {.name = "window", .axes = "2", .dtype = "int32", .announced_by = "has_windows"},
    // They are added to `bias`. Each needs the one before.
    bias_operand("bias1", "has_bias1"),
    bias_operand("bias2", "has_bias2"),
    bias_operand("bias3", "has_bias3"),

    // The rest are for the forward call alone.
    // A flat batch: the examples of the last batch dim share one query and one output, which have size 1
    // there. An example's rows are from its start up to its query length in `bounds`, in rising order.
    {.name = "query_starts", .axes = "", .dtype = "int32", .announced_by = "has_query_starts"},
    // What a stored key and value are multiplied by. The query heads of a group have the same.
    {.name = "key_scale", .axes = "N", .dtype = "float32", .announced_by = "has_key_scale"},
    {.name = "value_scale", .axes = "N", .dtype = "float32", .announced_by = "has_value_scale"},
    // For rounding to int8: how many rows, up to each and with it, are not known to be hidden throughout.
    {.name = "used_queries", .axes = "KT", .dtype = "int32", .announced_by = "has_used_queries"},
    {.name = "used_keys", .axes = "KS", .dtype = "int32", .announced_by = "has_used_keys"},
};

// One that a call lacks is zero, so for a new one zero must mean what calls did before.
struct AttentionAttributes {
  float scale, softcap, kept_scale;
  int64_t dropout_threshold, window_left, window_right, page_size;
  bool causal, reproducible, full_precision;
  std::string_view forced;
  std::string_view score_mod, score_slope, table_gradients, mask_mod;  // As in ModCode.
  FMHA_FIELDS(AttentionAttributes, scale, softcap, kept_scale, dropout_threshold, window_left, window_right,
              page_size, causal, reproducible, full_precision, forced, score_mod, score_slope,
              table_gradients, mask_mod);
};

}  // namespace fmha
