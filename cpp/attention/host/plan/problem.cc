#include "attention/host/plan/problem.h"

#include "attention/host/plan/family.h"

namespace fmha {
namespace {

Needs needs_of(const AttentionProblem& problem) {
  Needs needs{problem.dtype, problem.full_precision, problem.forced, problem.misaligned, {}};
  for (const AttentionFamily* family : kAttentionFamilies) {
    if (family->verdict) needs.verdicts.push_back(family->verdict(problem));
  }
  return needs;
}

void check_limits(const AttentionProblem& p) {
  using std::to_string;
  const auto refuse = [](const std::string& limit, const std::string& got) {
    require_for_kernels(false, "the CUDA kernels take " + limit + ", but got " + got);
  };
  require(std::min({p.batches, p.queries, p.keys, p.query_heads, p.key_heads, p.head_dim, p.value_dim}) > 0,
          "the CUDA kernels take no empty array");
  DType widest = p.dtype;
  for (const BiasFormat& bias : p.features.bias.of) widest = std::max(widest, bias.dtype);
  require(widest <= DType::kFloat32, "attention takes float16, bfloat16 and float32");
  require(p.query_heads % p.key_heads == 0, "the query heads must be a multiple of the key heads");
  for (const DType stored : {p.kv.key, p.kv.value}) {
    require(stored == p.dtype || (bytes_of(stored) == 1 && bytes_of(p.dtype) == 2),
            "the key and the value must have the query's dtype, or 8 bits beside its 16");
  }
  require(!p.features.flat || (p.kv.page_size && p.features.bounds && !p.features.dropout),
          "a flat batch needs pages and lengths, and takes no dropout");
  require(!p.kv.latent || (p.kv.page_size && p.value_dim <= p.head_dim),
          "a latent cache needs pages, and its values must be some of the keys' columns");
  const i64 dim = std::max(p.head_dim, p.value_dim), length = std::max(p.queries, p.keys);
  if (dim > kMaxHeadDim) refuse("head dims up to " + to_string(kMaxHeadDim), to_string(dim));
  if (length > kMaxLength) refuse("lengths up to " + to_string(kMaxLength), to_string(length));
  // A ragged tensor map counts the rows of all batches and heads in an int.
  const i64 heads_with_query = p.query_heads + p.fused_qkv * 2 * p.key_heads;
  for (const auto& [rows, heads] : {std::pair{p.queries, heads_with_query}, {p.keys, p.key_heads}}) {
    if (p.features.bounds && !p.kv.page_size && (double(p.batches) * rows + 1) * heads >= 1ll << 31) {
      refuse("(batch * length + 1) * heads under 2^31 with lengths or an offset",
             "(" + to_string(p.batches) + " * " + to_string(rows) + " + 1) * " + to_string(heads));
    }
  }
  // Blocks, warps and steps are counted in ints, and none covers less than 8 padded rows x 256 columns.
  // A paged call has only a forward pass, whose grid does not grow with the keys.
  const i64 rows = (p.kv.page_size ? p.queries : length) + 256;
  const double padded_rows = double(p.result_batches()) * double(p.query_heads) * double(rows);
  if (padded_rows * ceil_div(dim, 256) > double(1ll << 33)) {
    refuse("batch * heads * (length + 256) * ceil(head_dim / 256) up to 2^33",
           to_string(p.result_batches()) + " * " + to_string(p.query_heads) + " * " + to_string(rows) +
               " * " + to_string(ceil_div(dim, 256)));
  }
  // A tile list counts packed rows, and tiles, in ints.
  if ((p.features.flat || p.kv.latent) &&
      double(p.result_batches()) * (p.queries + p.flat_examples + 2) * p.query_heads >= 1 << 30) {
    refuse("(tokens + examples) * heads under 2^30 with query_starts or value_dim",
           "(" + to_string(p.result_batches() * p.queries) + " + " + to_string(p.batches) + ") * " +
               to_string(p.query_heads));
  }
}

}  // namespace

Band AttentionProblem::band() const {
  const auto limit = [](i64 reach) {
    return int(std::clamp<i64>(reach, -Band::kUnlimited, Band::kUnlimited));
  };
  return {int(queries), int(keys), -limit(window_left),
          least(limit(window_right), causal ? 0 : Band::kUnlimited)};
}

void AttentionProblem::require_scratch(i64 bytes) const {
  require(scratch_bytes >= bytes, "the call has " + std::to_string(scratch_bytes) +
                                      " bytes of scratch memory, but needs " + std::to_string(bytes));
}

BiasFormat bias_format(const PairShape& shape, DType dtype) {
  const int run = shape.keys % 8 == 0 && dtype != DType::kFloat32 ? 8 : shape.keys % 2 == 0 ? 2 : 1;
  return {true, dtype, shape.queries > 1, shape.keys > 1, run, false};
}

int AttentionProblem::typical_keys() const {
  return std::clamp<i64>(i64(band().high) - band().low, 1, ceil_div(keys, 1 + causal));
}

bool AttentionProblem::may_stage_bias() const {
  return features.bias.stageable() >= 0 && misaligned == Misaligned::kNone;
}

int AttentionProblem::most_keys_seen() const {
  const Band all = band();
  if (!features.bounds) return all.seen_by_any({0, all.rows}).size();
  return int(std::min(keys, i64(all.high) - all.low + all.rows));
}

int AttentionProblem::packed_gqa_heads(int most) const {
  if (features.dropout) return 1;  // It draws for 16 queries of one head at once.
  int heads = least(group(), most);
  while (group() % heads != 0) --heads;
  return heads;
}

int AttentionProblem::short_packed_gqa_heads() const {
  return is_short() ? packed_gqa_heads(kMostShortRows / queries) : 1;
}

Features AttentionProblem::backward_features(Pass pass) const {
  Features used = features;
  used.sinks = false;  // The LSE includes them.
  for (BiasFormat& bias : used.bias.of) bias.gradient &= pass.query_gradient;
  if (pass.sums_bias || pass.omits_bias) used.bias.of[shared_bias.index].gradient = pass.sums_bias;
  used.mods.gradient_reads *= pass.query_gradient;
  used.centers_keys &= pass.query_gradient;
  used.scale_gradient &= pass.gives_shift_gradient();
  used.key_flags &= pass.gives_shift_gradient();
  used.mods.slope &= pass.gives_qk_gradient() || used.scale_gradient;
  return used;
}

void check_supported(const AttentionProblem& problem) {
  check_limits(problem);
  check_forced(needs_of(problem));
}

Choice dispatch(const AttentionProblem& problem, const Device& device) {
  check_limits(problem);
  return dispatch(needs_of(problem), device);
}

}  // namespace fmha
