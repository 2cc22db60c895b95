#include "host/array.h"

#include <numeric>
#include <stdexcept>

namespace fmha {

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

Size Array::last_size(int back) const {
  return symbolic_dims.empty() ? last(back) : symbolic_dims[batch(back).size()];
}

Size Array::batch_size(int own_dims) const {
  Size count = 1;
  for (int back = dims.size(); back > own_dims; --back) count = count * last_size(back);
  return count;
}

Extents Array::extents() const { return strides ? *strides : Extents::dense(last(3), last(2)); }

void Array::swap_rows_and_heads() {
  const Extents stored = extents();
  strides = {int(last(2)), stored.head_stride, stored.row_stride, stored.batch_stride};
  std::swap(dims.end()[-3], dims.end()[-2]);
  if (!symbolic_dims.empty()) std::swap(symbolic_dims.end()[-3], symbolic_dims.end()[-2]);
}

void Array::keep_heads(i64 first, i64 count) {
  strides = extents();
  if (data) data = static_cast<char*>(data) + strides->index(0, 0, first) * last(1) * value_bytes;
  dims.end()[-2] = count;
  if (!symbolic_dims.empty()) symbolic_dims.end()[-2] = count;
}

bool Array::rows_are_aligned() const {
  return !present() || uintptr_t(data) % access_bytes(int(last(1) % 16 + 16) * value_bytes) == 0;
}

bool Array::overlaps(const Array& other) const {
  const uintptr_t a = uintptr_t(data), b = uintptr_t(other.data);
  return std::max(a, b) < std::min(a + bytes(), b + other.bytes());
}

void* Array::writable(bool is_aligned, i64 needed_bytes) const {
  if (!present()) return nullptr;
  if (!is_aligned) refuse_folded_result("at a misaligned address");
  if (bytes() < needed_bytes) {
    throw std::invalid_argument("a buffer has " + std::to_string(bytes()) + " bytes, but needs " +
                                std::to_string(needed_bytes));
  }
  return data;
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
        throw std::invalid_argument(
            "the CUDA kernels take an array whose batch dims fall in up to " +
            std::to_string(BatchMap::kMostRuns) +
            " runs between broadcast dims, but got more; merge some with reshape, or broadcast the array");
      }
      map.runs[count++].repeats = repeats;
    }
    map.runs[count - 1].size *= own[axis];
    run_end = repeats * own[axis];
  }
  return map;
}

void refuse_folded_result(const std::string& fault) {
  throw std::invalid_argument("XLA placed a result " + fault +
                              ", by folding an update of a larger array into the call. If the program was "
                              "exported with jax_fmha 0.1.0, export it again; or set "
                              "XLA_FLAGS=--xla_gpu_enable_dynamic_slice_fusion=false");
}

}  // namespace fmha
