#include "host/call.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <string>

namespace fmha {
namespace {

uintptr_t address_of(const Array& array) { return reinterpret_cast<uintptr_t>(array.data); }

bool overlap(const Array& a, const Array& b) {
  return std::max(address_of(a), address_of(b)) <
         std::min(address_of(a) + a.bytes(), address_of(b) + b.bytes());
}

// jax_fmha/_core/slice_fusion.py prevents this.
std::invalid_argument folded_result(const std::string& fault) {
  return std::invalid_argument(
      "XLA placed a result " + fault +
      ", by folding an update of a larger array into the call. If the program was exported "
      "with jax_fmha 0.1.0, export it again; or set "
      "XLA_FLAGS=--xla_gpu_enable_dynamic_slice_fusion=false");
}

}  // namespace

i64 Array::size() const { return std::accumulate(dims.begin(), dims.end(), i64(1), std::multiplies()); }

DType Array::dtype() const {
  if (!known_type) throw std::invalid_argument("an array has a dtype that no kernel takes");
  return *known_type;
}

i64 Array::last(int back) const { return dims[batch(back).size()]; }

std::span<const i64> Array::batch(int own_dims) const {
  if (std::ssize(dims) < own_dims) throw std::invalid_argument("an array has too few dims");
  return std::span(dims).first(dims.size() - own_dims);
}

bool Array::rows_are_aligned() const {
  return !present() || address_of(*this) % access_bytes(int(last(1) % 16 + 16) * value_bytes) == 0;
}

void* Array::aligned() const {
  if (!rows_are_aligned()) throw folded_result("at a misaligned address");
  return present() ? data : nullptr;
}

void Array::require_bytes(i64 needed) const {
  if (bytes() < needed) {
    throw std::invalid_argument("a buffer has " + std::to_string(bytes()) + " bytes, but needs " +
                                std::to_string(needed));
  }
}

BatchMap batch_map(std::span<const i64> own, std::span<const i64> batch) {
  const auto broadcasts = [](i64 size, i64 full) { return size == 1 || size == full; };
  if (!std::ranges::equal(own, batch, broadcasts))
    throw std::invalid_argument("the batch dims of a call's arrays do not agree");
  BatchMap map;
  int count = 0;
  u32 repeats = 1, run_end = 0;
  for (int axis = std::ssize(own) - 1; axis >= 0; repeats *= batch[axis--]) {
    if (own[axis] == 1) continue;
    if (repeats != run_end) {
      if (count == BatchMap::kMostRuns) {
        throw std::invalid_argument("the CUDA kernels take an array whose batch dims fall in up to " +
                                    std::to_string(BatchMap::kMostRuns) +
                                    " runs between broadcast dims, but got more");
      }
      map.runs[count++].repeats = repeats;
    }
    map.runs[count - 1].size *= own[axis];
    run_end = repeats * own[axis];
  }
  return map;
}

void Call::merge_splits(std::string_view split_axes) {
  const size_t splits = std::min(split_axes.find(' '), split_axes.size());
  for (size_t i = 0; splits > 0 && i * (splits + 1) < split_axes.size(); ++i) {
    const bool is_result = i < results.size();
    Array& array = is_result ? results[i] : operands.at(i - results.size());
    const i64 all_bytes = array.bytes();
    for (size_t split = 0; split < splits; ++split) {
      const char axis = split_axes.at(i * (splits + 1) + split);
      if (axis != '-') array.dims.at(splits + axis - 'a') *= array.dims.at(split);
    }
    array.dims.erase(array.dims.begin(), array.dims.begin() + splits);
    if (is_result && !only_loads && all_bytes > array.bytes()) {
      runtime::clear_bytes(static_cast<char*>(array.data) + array.bytes(), all_bytes - array.bytes(), stream);
    }
  }
}

void Call::require_separate_results(int operand_count) const {
  if (only_loads) return;
  for (const Array& result : results) {
    const auto overlaps = [&](const Array& other) { return &other != &result && overlap(result, other); };
    if (std::any_of(operands.begin(), operands.begin() + least(operand_count, operands.size()), overlaps) ||
        std::ranges::any_of(results, overlaps))
      throw folded_result("on top of another of the call's arrays");
  }
}

Misaligned Call::misaligned(std::initializer_list<int> matrices, std::initializer_list<int> rows) const {
  const auto in_rows = [&](int index) { return !operands.at(index).rows_are_aligned(); };
  const auto in_values = [](const Array& array) {
    return array.present() && address_of(array) % array.value_bytes != 0;
  };
  if (std::ranges::any_of(matrices, in_rows)) return Misaligned::kMatrices;
  return std::ranges::any_of(rows, in_rows) || std::ranges::any_of(operands, in_values) ? Misaligned::kOthers
                                                                                        : Misaligned::kNone;
}

}  // namespace fmha
