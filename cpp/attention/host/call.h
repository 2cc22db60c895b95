// The calls of attention, as jax_fmha/_attention/cuda/calls.py makes them.
#pragma once

#include <cstdint>

#include "host/call.h"

namespace fmha {

// The attributes of all three calls. A softcap, a dropout threshold or a page size is zero where there is
// none.
struct AttentionOptions {
  float scale, softcap, kept_scale;
  int64_t dropout_threshold, window_left, window_right, page_size, tables;
  bool causal, reproducible, full_precision;
  std::string_view forced;
  std::string_view score_mod, score_slope, table_gradients, mask_mod;  // As in ModCode.
  // Whether these operands follow the tables, in this order. A call that has none need not say so.
  std::optional<bool> has_scales, has_key_centers, has_key_flags;

  template <class Read>
  void read(Read read) {
    read("scale", scale), read("softcap", softcap), read("kept_scale", kept_scale);
    read("dropout_threshold", dropout_threshold);
    read("window_left", window_left), read("window_right", window_right), read("causal", causal);
    read("page_size", page_size), read("tables", tables), read("score_mod", score_mod),
        read("score_slope", score_slope);
    read("table_gradients", table_gradients), read("mask_mod", mask_mod);
    read("reproducible", reproducible), read("full_precision", full_precision), read("forced", forced);
    read("has_scales", has_scales), read("has_key_centers", has_key_centers),
        read("has_key_flags", has_key_flags);
  }
};

void attention_forward(const Call& call, const AttentionOptions& options);
void attention_backward(const Call& call, const AttentionOptions& options);
void attention_shift_gradient(const Call& call, const AttentionOptions& options);

}  // namespace fmha
