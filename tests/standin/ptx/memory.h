// Stands in for cpp/ptx/memory.h. Accesses go through `Vector`, so that the sanitizer checks their alignment.
#pragma once

#include "base/vector.h"
#include "ptx/thread.h"

namespace fmha::ptx {

FMHA_DEVICE char* dynamic_shared() { return standin::place.shared; }

template <bool kTransposed = false>
FMHA_DEVICE void ldmatrix(u32* pairs, const void* row, int distance = 0) {
  const auto* rows =
      gather(*reinterpret_cast<const Vector<u16, 8>*>(static_cast<const char*>(row) + distance), "ldmatrix");
  const int own_row = lane() / 4, own_column = lane() % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix, rows += 8) {
    const auto at = [&](int column) -> u32 {
      return kTransposed ? rows[column].x[own_row] : rows[own_row].x[column];
    };
    pairs[matrix] = at(own_column) | at(own_column + 1) << 16;
  }
}

FMHA_DEVICE u32 load_word(const void* from, int distance) {
  return *reinterpret_cast<const u32*>(static_cast<const char*>(from) + distance);
}

template <int kBytes>
FMHA_DEVICE void cp_async(void* to, const void* from, bool inside) {
  using Run = Vector<u32, kBytes / 4>;
  *static_cast<Run*>(to) = inside ? *static_cast<const Run*>(from) : Run{};
  standin::start_copy(to, to, kBytes);
}

template <int kPending = 0>
FMHA_DEVICE void cp_async_commit_and_wait() {
  standin::finish_copies(kPending);
}

FMHA_DEVICE void prefetch(const void*) {}

template <int kCount>
FMHA_DEVICE void atomic_add(float* to, const float* x) {
  for (int i = 0; i < kCount; ++i) reinterpret_cast<Vector<float, kCount>*>(to)->x[i] += x[i];
}

}  // namespace fmha::ptx
