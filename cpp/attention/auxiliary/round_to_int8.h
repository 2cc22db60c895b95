// Centers, balances and rotates the queries and the keys, and rounds them to int8.
#pragma once

#include "attention/params/int8_scores.h"
#include "tile/global.h"
#include "tile/registers.h"

namespace fmha {

// A thread block takes some rows of one head. Adjacent blocks take adjacent heads, and so adjacent memory.
template <Int8Config kConfig>
class RoundToInt8 {
  static constexpr int kColumns = kConfig.kLaneColumns, kLanes = kConfig.row_lanes(), kRun = 8;
  static constexpr int kRowsAtOnce = kConfig.rows_at_once(), kRows = kConfig.block_rows() / kRowsAtOnce;
  static_assert(kConfig.kRotatedColumns == 2 * kColumns && kRowsAtOnce % 8 == 0);
  static constexpr float kLargestCode = 127, kTiny = 0x1p-100f;
  // Of the integers that are added to kIntegerOrigin, less room for the codes' rounding.
  static constexpr float kLargestSum = 0x1p22f * 0.99f;

 public:
  using Params = Int8Params;

  static FMHA_DEVICE void run(const Params& params) {
    const int key_block = ptx::block_index() - params.query_blocks;
    if (key_block < 0) {
      RoundToInt8(params, false, ptx::block_index()).round_queries();
    } else {
      RoundToInt8(params, true, key_block).round_keys();
    }
  }

 private:
  FMHA_DEVICE RoundToInt8(const Params& params, bool of_keys, int index)
      : side_(of_keys ? params.keys : params.queries), head_(index % side_.heads) {
    const int blocks = ceil_div(side_.extents.rows, kConfig.block_rows());
    batch_ = index / side_.heads / blocks, first_row_ = index / side_.heads % blocks * kConfig.block_rows();
    length_ = params.length<kConfig>(batch_, of_keys);
    const i64 key_head = i64(batch_) * params.keys.heads + head_ / (side_.heads / params.keys.heads);
    channels_ = params.statistics + key_head * kConfig.channels() + kConfig.place_of(column());
    // A hidden key may hold anything, so it must not set the scale that it shares.
    const int* used = of_keys ? side_.used_of(key_head) : nullptr;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int at = row(i);
      counts_[i] =
          at < length_ && (!used || load_operand(used + at) > (at ? load_operand(used + at - 1) : 0));
    }
  }

  static FMHA_DEVICE int column() { return ptx::lane() % kLanes * kColumns; }
  static FMHA_DEVICE int own_row() { return floor_div(ptx::thread_index(), kLanes); }
  FMHA_DEVICE int row(int i) const { return first_row_ + i * kRowsAtOnce + own_row(); }

  FMHA_DEVICE void round_queries() {
    load();
    float addends[kRows] = {}, squares[kRows] = {}, square_of_mean = 0;
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const ChannelStatistics channel = channels_[j * kLanes];
      const float factor = channel.balance / kConfig.kRotatedColumns, mean = channel.query_mean * factor;
      square_of_mean += mean * mean;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float& x = x_[i][j];
        addends[i] += x * channel.key_mean, x = fmaf(x, factor, -mean), squares[i] += x * x;
      }
    }
    const float norm_of_mean = sqrtf(row_sum(square_of_mean));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      // By Cauchy and Schwarz, no key then takes a sum out of range.
      const float bound = (sqrtf(row_sum(squares[i])) + norm_of_mean) *
                          (kLargestCode * sqrtf(kConfig.kRotatedColumns * kConfig.columns()) / kLargestSum);
      const float scale = fmaxf(rotate(x_[i]) / kLargestCode, bound);
      // The addend also carries the row's NaN, which the codes cannot.
      const QueryTerms terms{ptx::from_bits(ptx::to_bits(ptx::reciprocal(scale)) & 0xffff0000),
                             row_sum(addends[i])};
      store(i, terms.inverse_scale, terms);
    }
  }

  FMHA_DEVICE void round_keys() {
    if (first_row_ >= length_) return;  // They are masked, whatever their codes and terms.
    load();
    float addends[kRows] = {};
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const ChannelStatistics channel = channels_[j * kLanes];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float& x = x_[i][j];
        x -= channel.key_mean, addends[i] += x * channel.query_mean, x *= channel.inverse_balance;
      }
    }
    // Positive floats compare like their bits, and a NaN's are the greatest. So the scale carries it.
    int largest = ptx::to_bits(kTiny);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const u32 rounded_up = (ptx::to_bits(rotate(x_[i]) / kLargestCode) + 0xffff) & 0xffff0000;
      addends[i] = row_sum(addends[i]);
      if (counts_[i])
        largest = greatest(largest, ptx::to_bits(fabsf(fmaf(addends[i], 0, ptx::from_bits(rounded_up)))));
    }
    const u32 scale = over_sharers(largest);
    const float inverse = ptx::reciprocal(ptx::from_bits(scale));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      KeyTerms terms{.origin = u16(ptx::to_bits(kIntegerOrigin) >> 16), .scale = u16(scale >> 16)};
      float left = counts_[i] ? addends[i] * inverse : 0;
#pragma unroll
      for (u16& part : terms.addend)
        part = ptx::to_bits(left) >> 16, left -= ptx::unpack<DType::kBFloat16>(part, 0);
      store(i, inverse, terms);
    }
  }

  FMHA_DEVICE void load() {
    using Run = Vector<u32, kRun / 2>;
    const GlobalRows<const u16, kConfig.head_dim> source(side_.source, side_.extents, batch_, 0, head_);
    Run runs[kRows][kColumns / kRun] = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; j += kRun) {
        if (counts_[i] && column() + j < kConfig.head_dim)
          runs[i][j / kRun] = load_operand(reinterpret_cast<const Run*>(source.at(row(i)) + column() + j));
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; j += kRun)
        read_floats<kConfig.dtype, kRun>(x_[i] + j, runs[i] + j / kRun);
    }
  }

  // A Hadamard transform over two lanes. It spreads an outlier channel, and multiplies dot products by its
  // size. Returns the row's largest magnitude.
  static FMHA_DEVICE float rotate(float (&x)[kColumns]) {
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
    float largest = kTiny;
#pragma unroll
    for (float& value : x)
      value = fmaf(value, sign, ptx::shuffle_xor(value, 1)), largest = fmaxf(largest, fabsf(value));
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) largest = fmaxf(largest, ptx::shuffle_xor(largest, bit));
    return largest;
  }

  static FMHA_DEVICE float row_sum(float x) {
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) x += ptx::shuffle_xor(x, bit);
    return x;
  }

  // The greatest over the threads whose keys share a scale: two adjacent rows of every eight.
  static FMHA_DEVICE int over_sharers(int own) {
    int* of_rows = reinterpret_cast<int*>(ptx::dynamic_shared());
    if (column() == 0) of_rows[own_row()] = own;
    ptx::sync_block();
#pragma unroll
    for (int slot = 0; slot < kRowsAtOnce / 4; ++slot)
      own = greatest(own, of_rows[fragment::column(own_row() / 2, slot)]);
    return own;
  }

  template <class Terms>
  FMHA_DEVICE void store(int i, float factor, const Terms& terms) const {
    if (row(i) >= side_.extents.rows || column() >= kConfig.columns()) return;
    Vector<u32, 4> codes;
#pragma unroll
    for (int j = 0; j < kColumns; j += 4) {
      const float* x = x_[i] + j;
      codes.x[j / 4] =
          ptx::pack_bytes<DType::kInt8>(x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor);
    }
    const GlobalRows<signed char, kConfig.columns()> to(side_.codes, side_.head_major(), batch_, row(i),
                                                        head_);
    *reinterpret_cast<Vector<u32, 4>*>(to.at(0) + column()) = codes;
    if (column() == 0) side_.terms_of<Terms>(batch_, head_)[row(i)] = terms;
  }

  const Int8Side& side_;
  int head_, batch_, first_row_, length_;
  const ChannelStatistics* channels_;  // This lane's first.
  bool counts_[kRows];
  float x_[kRows][kColumns];
};

}  // namespace fmha
