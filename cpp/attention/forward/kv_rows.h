// A tile's keys and values, for the kernels whose threads copy them: contiguous or paged, of the queries'
// type or 8-bit, apart or latent. StagedTile loads and widens any of these.
#pragma once

#include "attention/params/forward.h"
#include "tile/global.h"

namespace fmha {

template <KvFormat kFormat, Features kFeatures, int kHeadDim, int kValueDim>
class KvRows {
 public:
  FMHA_DEVICE KvRows(const ForwardJob& job, const KvArrays& arrays, WorkTile work, const Band& band,
                     Span queries)
      : job_(job), arrays_(arrays), work_(work), length_(band.columns), seen_(band.seen_by_any(queries)) {}

  FMHA_DEVICE auto keys() const { return rows<kFormat.key, kHeadDim>(arrays_.key, job_.key_batches, false); }
  FMHA_DEVICE auto values() const {
    return rows<kFormat.value, kFormat.latent ? kHeadDim : kValueDim>(arrays_.value, job_.value_batches,
                                                                      true);
  }

 private:
  // A masked key's weight is zero, but 0 * NaN in V is NaN. So rows past the length load as zeros, and so do
  // those of pages that the window has left behind, which may be another batch's by now.
  template <DType kType, int kDim>
  FMHA_DEVICE auto rows(const void* array, const BatchMap& batches, bool ends_at_length) const {
    const GlobalRows<const Element<kType>, kDim> all(
        array, job_.key_extents, batches.of_operand<kFeatures.sharing>(work_.batch), 0, job_.key_head(work_));
    if constexpr (kFormat.page_size > 0) {
      return PagedRows<const Element<kType>, kDim, kFormat.page_size>{all, arrays_.pages.of(work_.batch),
                                                                      seen_, 0};
    } else {
      return all.shortened(ends_at_length ? job_.band.columns - length_ : 0);
    }
  }

  const ForwardJob& job_;
  const KvArrays& arrays_;
  WorkTile work_;
  int length_;
  Span seen_;
};

}  // namespace fmha
