// Attention's optional operands: which of them a kernel is compiled for, and where they are.
#pragma once

#include "attention/params/band.h"
#include "attention/params/block_mask.h"
#include "attention/params/mask_bits.h"
#include "attention/params/mods.h"
#include "base/batch_map.h"
#include "base/operand.h"

namespace fmha {

struct BiasFormat {
  bool present;
  DType dtype;
  bool by_query, by_key;  // Whether it varies along them.
  int run;                // How many adjacent values one aligned load can bring: 1, 2 or 8.
  bool gradient;
  FMHA_FIELDS(BiasFormat, present, dtype, by_query, by_key, run, gradient);
};

struct BiasFeatures {
  static constexpr int kMost = 4;

  BiasFormat of[kMost];  // Those that are present come first.
  int stages;            // Of `stageable()`, in shared memory. Each warp loads its own cells of the others.
  FMHA_FIELDS(BiasFeatures, of, stages);

  FMHA_CONSTEXPR int count() const {
    int found = 0;
    for (const BiasFormat& format : of) found += format.present;
    return found;
  }
  // The first whose blocks TMA can copy, or -1.
  FMHA_CONSTEXPR int stageable() const {
    for (int i = 0; i < kMost; ++i) {
      if (of[i].run == 8 && of[i].by_query) return i;
    }
    return -1;
  }
  FMHA_CONSTEXPR DType staged_dtype() const { return stages ? of[stageable()].dtype : DType::kFloat16; }
};

struct Features {
  bool bounds, traced_window, segments, mask, softcap, alibi, sinks, dropout, traced_scale;
  bool centers_keys;    // Subtracts the keys' center when computing dQ.
  bool scale_gradient;  // From the shift pass.
  bool key_flags;       // The shift pass takes only flagged heads, and corrects delta itself.
  bool max_score;       // The forward pass also stores each row's largest score.
  bool flat;            // The examples of a flat batch share their queries' and their results' arrays.
  bool listed;          // The tiles come from a TileList.
  bool key_scale, value_scale;
  BiasFeatures bias;
  ModFeatures mods;
  Sharing sharing;
  // See attention/softmax/pack_gqa.h.
  int packed_gqa_heads = 1;
  FMHA_FIELDS(Features, bounds, traced_window, segments, mask, softcap, alibi, sinks, dropout, traced_scale,
              centers_keys, scale_gradient, key_flags, max_score, flat, listed, key_scale, value_scale, bias,
              mods, sharing, packed_gqa_heads);

  FMHA_CONSTEXPR bool has_block_mask() const { return segments || mask || mods.mask; }
  FMHA_CONSTEXPR bool only_adds_to_scores() const { return !softcap && !mods.score; }
  FMHA_CONSTEXPR bool alters_scores() const { return softcap || alibi || bias.count() || mods.score; }
  FMHA_CONSTEXPR bool has_slopes() const { return softcap || mods.score; }  // As in ScoreSlopes.
};

// One batch's sequence lengths and query offset.
struct Bounds {
  int queries, keys, offset;
};

struct Window {
  int left, right;
};

// An array that broadcasts to [batch, head, query, key].
struct PairLayout {
  BatchMap batches;
  int heads;
  int query_stride, key_stride;
  i64 matrix_size;

  template <Features kFeatures>
  FMHA_CONSTEXPR int matrix(int batch, int head) const {
    // Main loops call this, and most arrays are for each example or for all, which needs no division.
    const BatchMap::Run run = batches.runs[0];
    const bool is_plain =
        kFeatures.sharing.runs == 1 && run.repeats == 1 && (run.size == 1 || u32(batch) < run.size);
    return (is_plain ? least(batch, run.size - 1) : batches.at<kFeatures.sharing.runs>(batch)) * heads +
           least(head, heads - 1);
  }
  FMHA_CONSTEXPR i64 offset(int query, int key) const { return i64(query) * query_stride + key * key_stride; }
};

struct Bias {
  const void* values;
  float* gradient;  // Zero at first.
  PairLayout layout, gradient_layout;
};

struct Extras {
  int queries, keys, heads;
  const Bounds* bounds;                      // [batch]
  const int *query_segments, *key_segments;  // [batch, row]
  MaskBits mask;
  PairLayout mask_layout;
  Bias biases[BiasFeatures::kMost];
  float* max_scores;            // [batch, head, query]
  float* lse_lo;                // The LSE's float32 rounding error, or null.
  const float *slopes, *sinks;  // [batch, head]
  const u32* seeds;             // [batch, head, 2]
  float softcap;
  u32 dropout_threshold;  // Of 65,536.
  float kept_scale;
  BlockMask block_mask;
  const Origin* origins;  // [batch, head]
  Tables tables;
  const float* scales;                     // [batch]
  const Window* windows;                   // [batch]
  const float *key_scales, *value_scales;  // [batch, head]
  int flat_examples;

  // An example's batch in the output and the LSE.
  template <Features kFeatures>
  FMHA_CONSTEXPR int result_batch(int batch) const {
    return kFeatures.flat ? floor_div(batch, flat_examples) : batch;
  }

  FMHA_CONSTEXPR i64 head_index(int batch, int head) const { return i64(batch) * heads + head; }
  FMHA_CONSTEXPR i64 query_index(int batch, int query, int head) const {
    return (i64(batch) * queries + query) * heads + head;
  }

  template <Features kFeatures>
  FMHA_CONSTEXPR float scale_of(int batch, float fixed) const {
    return kFeatures.traced_scale ? load_operand(scales + batch) : fixed;
  }

  template <Features kFeatures>
  FMHA_CONSTEXPR int query_offset(int batch) const {
    return kFeatures.bounds ? clamp(load_operand(bounds + batch).offset, -kMaxLength, kMaxLength) : 0;
  }

  // `whole` is the band of the arrays' sizes, at no offset.
  template <Features kFeatures, bool kTransposed>
  FMHA_CONSTEXPR Band band_of(Band whole, int batch) const {
    if constexpr (kFeatures.traced_window) {
      const Window own = load_operand(windows + batch);
      whole = kTransposed ? whole.narrowed(own.right, own.left) : whole.narrowed(own.left, own.right);
    }
    if constexpr (!kFeatures.bounds) return whole;
    const Bounds own = load_operand(bounds + batch);
    const int offset = query_offset<kFeatures>(batch);
    return kTransposed ? whole.within(own.keys, own.queries, -offset)
                       : whole.within(own.queries, own.keys, offset);
  }

  // `band` is this batch's, with the stationary side as its rows.
  template <Features kFeatures>
  FMHA_CONSTEXPR auto blocks_of(const Band& band, int batch, int head, int tile, int tile_rows,
                                int block_columns) const {
    if constexpr (kFeatures.has_block_mask()) {
      const int* list = block_mask.of(batch, head, tile);
      return TileBlocks<true>{{0, list[0]}, list};
    } else {
      return TileBlocks<false>{band.blocks_seen_by(tile, tile_rows, block_columns), nullptr};
    }
  }
};

}  // namespace fmha
