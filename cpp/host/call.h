// The arrays of one call. Nothing but handlers.cc knows of XLA, so that tests can make calls without it.
#pragma once

#include <any>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "host/dispatch.h"
#include "runtime/driver.h"

namespace fmha {

// A dense array. An absent operand is an empty one. Errors are std::invalid_argument.
struct Array {
  void* data;
  int value_bytes;
  std::optional<DType> known_type;
  std::vector<i64> dims;

  i64 size() const;
  i64 bytes() const { return size() * value_bytes; }
  bool present() const { return size() > 0; }
  DType dtype() const;
  i64 last(int back) const;  // `last(1)` is the last dim.
  std::span<const i64> batch(int own_dims) const;

  // An array can be a slice of a larger buffer, and kernels use the widest accesses that a row allows.
  bool rows_are_aligned() const;
  void* aligned() const;  // A result's data. Null if it is absent.

  // Null if it is absent.
  template <class T>
  T* holding(i64 count) const {
    if (present()) require_bytes(count * sizeof(T));
    return present() ? static_cast<T*>(data) : nullptr;
  }
  void require_bytes(i64 needed) const;
};

// `own` has the rank of `batch`, and each of its dims is that of `batch` or 1.
BatchMap batch_map(std::span<const i64> own, std::span<const i64> batch);

// Finds a call's kernels on a described GPU, with no driver. The call's arrays then have no data.
struct DryRun {
  Device device;
  std::vector<KernelPlan> kernels = {};
  std::any plan = {};  // Keeps what `planned` returns alive.
};

struct Call {
  // Operands beyond those that an operation takes are ignored. A caller can alias them to the results, to
  // choose what that memory holds beforehand.
  std::vector<Array> operands, results;
  runtime::Stream stream;
  bool only_loads;            // Plans, compiles and loads, which may block, and adds nothing to the stream.
  DryRun* dry_run = nullptr;  // Goes with `only_loads`.

  // Undoes the split form of jax_fmha/_core/custom_call.py, which explains `split_axes`.
  void merge_splits(std::string_view split_axes);

  // Throws if a result overlaps another, or one of the operands that the operation takes.
  void require_separate_results(int operand_count) const;

  // Kernels load `matrices` and `rows` by whole runs of a row, and other operands value by value.
  Misaligned misaligned(std::initializer_list<int> matrices, std::initializer_list<int> rows = {}) const;
};

}  // namespace fmha
