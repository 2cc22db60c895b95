// Stores a warp's rows of the forward pass's output, or of a split's partial output, from its registers.
#pragma once

#include "attention/params/forward.h"
#include "attention/softmax/lse.h"
#include "attention/softmax/pack_gqa.h"
#include "tile/store.h"

namespace fmha {

template <DType kType, int kValueDim, class Frag>
class OutputStore {
  static constexpr Features kFeatures = Frag::kFeatures;

 public:
  FMHA_DEVICE OutputStore(const ForwardJob& job, const Frag& frag, int first_column)
      : job_(job), frag_(frag), first_column_(first_column) {}

  template <class Output>
  FMHA_DEVICE void normalised(void* array, const Output& acc_O, const float (&factors)[2]) const {
    const int batch = job_.extras.result_batch<kFeatures>(frag_.batch);
    store<kType>(rows<Element<kType>, kValueDim>(array, job_.output_extents, batch), first_column_, acc_O,
                 factors);
  }

  // If the call wants it.
  template <class Output>
  FMHA_DEVICE void unscaled(void* array, const Output& acc_O, const float (&normalisers)[2]) const {
    using Row = SoftmaxRow<kFeatures>;
    if (kFeatures.dropout && array) {
      normalised(array, acc_O,
                 {Row::unscaled(normalisers[0], job_.extras), Row::unscaled(normalisers[1], job_.extras)});
    }
  }

  // Query 0 would have `partial_row`.
  template <class Output>
  FMHA_DEVICE void partial(int partial_row, const Output& acc_O) const {
    constexpr int kDim = round_up(kValueDim, Partials::kRun);
    float* first = job_.partials.outputs + job_.extras.query_index(0, partial_row, 0) * kDim;
    store<DType::kFloat32>(rows<float, kDim>(first, Extents::dense(frag_.rows(), job_.extras.heads), 0),
                           first_column_, acc_O, {1, 1});
  }

 private:
  template <class T, int kDim>
  FMHA_DEVICE auto rows(void* array, Extents extents, int batch) const {
    if constexpr (kFeatures.listed) extents.rows = frag_.rows();
    return PackGqa<Frag::kHeads>::rows(GlobalRows<T, kDim>(array, extents, batch, 0, frag_.first_head),
                                       extents.head_stride)
        .from(frag_.first_row);
  }

  const ForwardJob& job_;
  const Frag& frag_;
  int first_column_;
};

}  // namespace fmha
