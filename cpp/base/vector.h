// Values that are loaded or stored with one vector access.
#pragma once

namespace fmha {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T x[kCount];
};

}  // namespace fmha
