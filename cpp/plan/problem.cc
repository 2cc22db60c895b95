#include "plan/problem.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace fmha {
namespace {

void require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

const std::string kUseXla = "; implementation=\"xla\" has no such limit";

}  // namespace

void check_supported(const AttentionProblem& p) {
  require(std::min({p.batches, p.queries, p.keys, p.query_heads, p.key_heads, p.head_dim, p.value_dim}) > 0,
          "the CUDA kernels take no empty array");
  require(p.query_heads % p.key_heads == 0, "the query heads must be a multiple of the key heads");
  require(p.head_dim == p.value_dim && (p.head_dim == 64 || p.head_dim == 128 || p.head_dim == 256),
          "the CUDA kernels take head dims 64, 128 and 256, the same for query and value, but got " +
              std::to_string(p.head_dim) + " and " + std::to_string(p.value_dim) + kUseXla);
  const i64 length = std::max(p.queries, p.keys);
  require(length <= kMaxLength, "the CUDA kernels take lengths up to " + std::to_string(kMaxLength) +
                                    ", but got " + std::to_string(length) + kUseXla);
  // Tiles, warps and steps are counted in ints, and none covers fewer than 8 rows of a padded length.
  constexpr double kMaxRows = 1ll << 33;
  require(double(p.batches) * double(p.query_heads) * double(length + 256) <= kMaxRows,
          "the CUDA kernels take batch * heads * (length + 256) up to 2^33, but got " +
              std::to_string(p.batches) + " * " + std::to_string(p.query_heads) + " * (" +
              std::to_string(length) + " + 256)" + kUseXla);
}

void check_supported(const Device& device) {
  require(device.compute_capability == 90,
          "the CUDA kernels need a Hopper GPU (compute capability 9.0), but this one has " +
              std::to_string(device.compute_capability / 10) + "." +
              std::to_string(device.compute_capability % 10) + kUseXla);
}

}  // namespace fmha
