// Centers, balances and rotates the queries and the keys, and rounds each row to int8 with its own scale.
#pragma once

#include "attention/params/int8_scores.h"
#include "tile/global.h"
#include "tile/registers.h"

namespace fmha {

// A thread block takes some rows of one head. Adjacent blocks take adjacent heads, and so adjacent memory.
template <Int8Config kConfig>
class RoundToInt8 {
  static constexpr int kColumns = kConfig.kLaneColumns, kLanes = kConfig.row_lanes(), kRun = 8;
  static constexpr int kRowsAtOnce = kConfig.kThreads / kLanes, kInFlight = 4;
  static_assert(kConfig.kRotatedColumns == 2 * kColumns);

  struct Stored {
    Vector<u32, kRun / 2> runs[kColumns / kRun];
  };

 public:
  using Params = Int8Params;

  static FMHA_DEVICE void run(const Params& params) {
    const bool of_keys = ptx::block_index() >= params.query_blocks;
    const Int8Side& side = of_keys ? params.keys : params.queries;
    const int index = ptx::block_index() - of_keys * params.query_blocks, head = index % side.heads,
              chunks = ceil_div(side.extents.rows, kConfig.block_rows()), batch = index / side.heads / chunks;
    // A key past the length is masked, whatever its codes and terms.
    const int first = index / side.heads % chunks * kConfig.block_rows(),
              rows = of_keys ? params.length<kConfig>(batch, true) : side.extents.rows;
    const i64 key_head = i64(batch) * params.keys.heads + head / (side.heads / params.keys.heads);
    const RoundToInt8 self(params.statistics + key_head * kConfig.columns(), of_keys);

    const GlobalRows<const u16, kConfig.head_dim> source(side.source, side.extents, batch, 0, head);
    const GlobalRows<signed char, kConfig.columns()> codes(side.codes, side.code_extents(), batch, 0, head);
    RowTerms* terms = side.terms_of(batch, head);
#pragma unroll 1
    for (int done = first; done < least(first + kConfig.block_rows(), rows);
         done += kInFlight * kRowsAtOnce) {
      const auto row = [&](int i) { return done + i * kRowsAtOnce + floor_div(ptx::thread_index(), kLanes); };
      Stored stored[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int j = 0; j < kColumns; j += kRun) {
          const auto* run = reinterpret_cast<const Vector<u32, kRun / 2>*>(source.at(row(i)) + column() + j);
          if (row(i) < rows && column() + j < kConfig.head_dim) stored[i].runs[j / kRun] = load_operand(run);
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        Vector<u32, 4> own;
        const RowTerms found = self.round(stored[i], own);
        if (row(i) >= rows || column() >= kConfig.columns()) continue;
        *reinterpret_cast<Vector<u32, 4>*>(codes.at(row(i)) + column()) = own;
        if (column() == 0) terms[row(i)] = found;
      }
    }
  }

 private:
  FMHA_DEVICE RoundToInt8(const ChannelStatistics* channels, bool of_keys) : of_keys_(of_keys) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const ChannelStatistics own =
          column() < kConfig.columns() ? channels[column() + i] : ChannelStatistics{};
      mean_[i] = of_keys ? own.key_mean : own.query_mean,
      other_mean_[i] = of_keys ? own.query_mean : own.key_mean;
      factor_[i] = of_keys ? own.inverse_balance : own.balance;
      if (!of_keys) product_of_means_ += own.query_mean * own.key_mean;
    }
  }

  static FMHA_DEVICE int column() { return ptx::lane() % kLanes * kColumns; }

  FMHA_DEVICE RowTerms round(const Stored& stored, Vector<u32, 4>& codes) const {
    float x[kColumns], addend = product_of_means_, largest = 0x1p-100f;
#pragma unroll
    for (int i = 0; i < kColumns; i += kRun) read_floats<kConfig.dtype, kRun>(x + i, stored.runs + i / kRun);
    // The addend also carries the row's NaN, which the codes cannot.
#pragma unroll
    for (int i = 0; i < kColumns; ++i) x[i] -= mean_[i], addend += x[i] * other_mean_[i], x[i] *= factor_[i];
    rotate(x);
#pragma unroll
    for (const float value : x) largest = fmaxf(largest, fabsf(value));
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2)
      largest = fmaxf(largest, ptx::shuffle_xor(largest, bit)), addend += ptx::shuffle_xor(addend, bit);
    const float scale = largest * (1.f / 127), inverse = ptx::reciprocal(scale);
#pragma unroll
    for (int i = 0; i < kColumns; i += 4) {
      codes.x[i / 4] = ptx::pack_bytes<DType::kInt8>(x[i] * inverse, x[i + 1] * inverse, x[i + 2] * inverse,
                                                     x[i + 3] * inverse);
    }
    return of_keys_ ? RowTerms{scale, addend * inverse} : RowTerms{scale / kConfig.kRotatedColumns, addend};
  }

  // A Hadamard transform over two lanes. It spreads an outlier channel, and multiplies dot products by its
  // size.
  static FMHA_DEVICE void rotate(float (&x)[kColumns]) {
#pragma unroll
    for (int bit = 1; bit < kColumns; bit *= 2) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (i & bit) continue;
        const float low = x[i], high = x[i + bit];
        x[i] = low + high, x[i + bit] = low - high;
      }
    }
    const float sign = ptx::lane() % 2 ? -1 : 1;
#pragma unroll
    for (float& value : x) value = fmaf(value, sign, ptx::shuffle_xor(value, 1));
  }

  bool of_keys_;
  float mean_[kColumns], other_mean_[kColumns], factor_[kColumns];
  float product_of_means_ = 0;  // This lane's share. Only the queries' addends have it.
};

}  // namespace fmha
