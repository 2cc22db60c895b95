// A pipeline whose stages are filled from both blocks of a cluster, so the consumers release them in both.
#pragma once

#include "ptx/multicast.h"
#include "tile/pipeline.h"

namespace fmha {

// Its barriers count the consumers of both blocks, and need a cluster barrier before their first use.
template <class Stage, int kStages>
class PairedPipeline : public Pipeline<Stage, kStages> {
 public:
  FMHA_DEVICE PairedPipeline(Stage (&stages)[kStages], PipelineBarriers<kStages>& barriers)
      : PairedPipeline::Pipeline(stages, barriers), barriers_(barriers) {}

  FMHA_DEVICE void release() {
    if (ptx::lane() < 2) ptx::arrive_in_cluster(ptx::lane(), barriers_.empty[this->stage()]);
    this->advance();
  }

  // Producer: a block must not exit before the other's last releases have reached it.
  FMHA_DEVICE void drain() {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) this->acquire(), this->advance();
  }

 private:
  PipelineBarriers<kStages>& barriers_;
};

}  // namespace fmha
