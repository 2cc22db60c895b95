// An operand or a result of a call.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/tensor.h"
#include "host/size.h"

namespace fmha {

// An array, dense unless it has `strides`. An absent operand is an empty one. Errors are
// std::invalid_argument.
struct Array {
  void* data = nullptr;
  int value_bytes = 0;
  std::optional<DType> known_type = {};
  std::vector<i64> dims = {};
  std::vector<Size> symbolic_dims = {};  // Empty unless one is a symbol. Each symbol is then 2 in `dims`.
  std::optional<Extents> strides = {};

  i64 size() const;
  i64 bytes() const { return size() * value_bytes; }
  bool present() const { return value_bytes > 0 && size() > 0; }
  DType dtype() const;
  i64 last(int back) const;  // `last(1)` is the last dim.
  std::span<const i64> batch(int own_dims) const;

  // Like `last` and the product of `batch`, with any symbols.
  Size last_size(int back) const;
  Size batch_size(int own_dims) const;

  // These are for [..., row, head, column]. The last two make it a view, and move no data.
  Extents extents() const;
  void swap_rows_and_heads();
  void keep_heads(i64 first, i64 count);

  // An array can be a slice of a larger buffer, and kernels use the widest accesses that a row allows.
  bool rows_are_aligned() const;
  bool overlaps(const Array& other) const;

  // These are null for an absent array. The last two are for results, which kernels store by whole runs of a
  // row, or value by value.
  template <class T = void>
  const T* as() const {
    return present() ? static_cast<const T*>(data) : nullptr;
  }
  template <class T = void>
  T* rows_to_write(i64 needed_bytes) const {
    return static_cast<T*>(writable(rows_are_aligned(), needed_bytes));
  }
  template <class T>
  T* values_to_write(i64 count) const {
    return static_cast<T*>(writable(uintptr_t(data) % sizeof(T) == 0, count * sizeof(T)));
  }

 private:
  void* writable(bool is_aligned, i64 needed_bytes) const;
};

// `own` has the rank of `batch`, and each of its dims is that of `batch` or 1.
BatchMap batch_map(std::span<const i64> own, std::span<const i64> batch);

// For a result that XLA's dynamic-slice fusion has misplaced. jax_fmha/_core/slice_fusion.py prevents that.
[[noreturn]] void refuse_folded_result(const std::string& fault);

}  // namespace fmha
