#include "attention/host/plan/forward/int8_scores.h"

#include <array>

#include "base/swizzle.h"

namespace fmha {
namespace {

// Up to this head dim the softmax takes about as long as the MMAs.
constexpr int kWidestSoftmaxBoundHead = 96;
// Rounding a row takes nearly as long as the MMAs save on so many of its scores.
constexpr int kScoresForARow = 1792;

Int8Config int8_config(const AttentionProblem& problem) {
  return {problem.dtype, int(problem.head_dim), problem.features.bounds};
}

// Those that hold whatever the lengths.
std::string fixed_obstacle(const AttentionProblem& problem) {
  if (bytes_of(problem.dtype) != 2) return "the operands are not 16-bit";
  if (problem.is_forward_only()) return "the keys are in pages, or scaled";
  if (problem.is_wide()) return "a head dim is over 256";
  if (problem.ignores_capacity())
    return "with lengths, reproducible=True keeps the cache's size from choosing";
  if (problem.forced.empty() && problem.head_dim <= kWidestSoftmaxBoundHead)
    return "a head dim up to " + std::to_string(kWidestSoftmaxBoundHead) + " gains too little";
  return "";
}

// The queries' codes and terms, the keys', and the statistics.
std::array<Size, 5> int8_array_bytes(const AttentionProblem& problem, const Lengths& lengths) {
  const Int8Config config = int8_config(problem);
  const Size queries = lengths.batches * problem.query_heads * lengths.queries,
             keys = lengths.batches * problem.key_heads * lengths.keys;
  return {queries * config.columns(), queries * sizeof(QueryTerms), keys * config.columns(),
          keys * sizeof(KeyTerms),
          lengths.batches * (problem.key_heads * config.channels() * sizeof(ChannelStatistics))};
}

}  // namespace

std::string obstacle_to_int8_scores(const AttentionProblem& problem) {
  if (const std::string fixed = fixed_obstacle(problem); !fixed.empty()) return fixed;
  // Not so once a symbolic batch is 1.
  if (problem.features.sharing.operands) return "an operand is shared by several examples";
  const double queries = double(problem.queries) * problem.group();
  // With an offset, a causal mask may hide as few keys as there are queries.
  const i64 keys = problem.features.bounds && !problem.windowed()
                       ? std::max<i64>(problem.typical_keys(), problem.keys - problem.queries / 2)
                       : problem.typical_keys();
  const bool gains = !problem.forced.empty() || queries * keys >= kScoresForARow * (queries + problem.keys);
  return gains ? "" : "rounding the operands would take longer than it saves at these lengths";
}

Size int8_scores_bytes(const AttentionProblem& problem, const Lengths& lengths) {
  if (!problem.eight_bit ||
      !(lengths.are_known() ? obstacle_to_int8_scores : fixed_obstacle)(problem).empty())
    return 0;
  Size total = swizzle::kRowBytes;  // To start at a cache line.
  for (const Size& bytes : int8_array_bytes(problem, lengths))
    total = total + round_up(bytes, swizzle::kRowBytes);
  return total;
}

Int8ScoresPlan plan_int8_scores(const AttentionProblem& problem, const Target& target) {
  const Int8Config config = int8_config(problem);
  const i64 query_blocks =
                problem.batches * problem.query_heads * ceil_div(problem.queries, config.block_rows()),
            key_blocks = problem.batches * problem.key_heads * ceil_div(problem.keys, config.block_rows());
  return {instantiate({"attention_channel_statistics", "attention/auxiliary/channel_statistics.h",
                       "FindChannelStatistics", source_of(config)},
                      target, problem.batches * problem.key_heads, config.kSamplingWarps * kWarpSize,
                      config.sampling_shared_bytes(), {.start = Start::kEarly}),
          instantiate({"attention_round_to_int8", "attention/auxiliary/round_to_int8.h", "RoundToInt8",
                       source_of(config)},
                      target, query_blocks + key_blocks, config.kThreads, config.rows_at_once() * sizeof(int),
                      {.resident = 2, .start = Start::kEarly}),
          int(query_blocks)};
}

void place_int8_scores(const AttentionProblem& problem, char* memory, Int8Params& params) {
  const auto bytes = int8_array_bytes(problem, problem.lengths());
  int index = 0;
  const auto place = [&]<class T>(T*& array) {
    memory += -reinterpret_cast<u64>(memory) % swizzle::kRowBytes;
    array = reinterpret_cast<T*>(memory), memory += bytes[index++].value;
  };
  place(params.queries.codes), place(params.queries.terms), place(params.keys.codes),
      place(params.keys.terms);
  place(params.statistics);
}

}  // namespace fmha
