#include "plan/problem.h"

#include <algorithm>
#include <stdexcept>

namespace fmha {

void require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

void check_limits(const AttentionProblem& p) {
  using std::to_string;
  const auto refuse = [](const std::string& limit, const std::string& got) {
    throw std::invalid_argument("the CUDA kernels take " + limit + ", but got " + got +
                                "; implementation=\"xla\" has no such limit");
  };
  require(std::min({p.batches, p.queries, p.keys, p.query_heads, p.key_heads, p.head_dim, p.value_dim}) > 0,
          "the CUDA kernels take no empty array");
  require(p.query_heads % p.key_heads == 0, "the query heads must be a multiple of the key heads");
  const i64 dim = std::max(p.head_dim, p.value_dim), length = std::max(p.queries, p.keys);
  if (dim > kMaxHeadDim) refuse("head dims up to " + to_string(kMaxHeadDim), to_string(dim));
  if (length > kMaxLength) refuse("lengths up to " + to_string(kMaxLength), to_string(length));
  // Blocks, warps and steps are counted in ints, and none covers less than 8 padded rows x 256 columns.
  const double padded_rows = double(p.batches) * double(p.query_heads) * double(length + 256);
  if (padded_rows * ceil_div(dim, 256) > double(1ll << 33)) {
    refuse("batch * heads * (length + 256) * ceil(head_dim / 256) up to 2^33",
           to_string(p.batches) + " * " + to_string(p.query_heads) + " * " + to_string(length + 256) + " * " +
               to_string(ceil_div(dim, 256)));
  }
}

}  // namespace fmha
