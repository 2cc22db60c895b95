// The warp family's row: its tile sizes and its launches. Each choice lists its candidates, best first, and
// takes the first that fits.
#include <bit>

#include "attention/host/call.h"
#include "attention/warp/config.h"
#include "attention/warp/tangent_config.h"
#include "host/launch.h"

namespace fmha {
namespace {

constexpr int kWidest = 256;                                  // Columns of a chunk or a slice.
constexpr int kMostRegisters = 256, kRegisterFile = 1 << 16;  // Of a thread, and of a multiprocessor.

bool loads_16_bit_matrices(Atom atom) { return atom == Atom::kAmpere || atom == Atom::kTuring; }

// The registers that an atom's own operands leave for accumulators.
int accumulator_budget(Atom atom) {
  return loads_16_bit_matrices(atom) ? 192 : atom == Atom::kFma ? 96 : 160;
}

// For a kernel with these columns of results, and up to three blocks of scores, in registers.
std::vector<WarpTiling> tilings(DType dtype, Atom atom, int result_columns, int score_blocks) {
  // The long steps of the FMA atom gain nothing from large blocks, and take long to compile.
  const int most_rows = atom == Atom::kFma ? 32 : loads_16_bit_matrices(atom) ? 128 : 64;
  std::vector<WarpTiling> found;
  for (const int row_tiles : {2, 1}) {
    for (int rows = most_rows; rows * bytes_of(dtype) >= 64; rows /= 2) {
      if (row_tiles * (result_columns + score_blocks * rows) / 2 > accumulator_budget(atom)) continue;
      // Short steps cost more in barriers than sharing the loads saves.
      if (row_tiles == 2 && rows < most_rows && score_blocks * rows * bytes_of(dtype) < 128) continue;
      found.push_back({dtype, atom, row_tiles == 2 || atom == Atom::kFma ? 4 : 8, row_tiles, rows});
    }
  }
  return found;
}

// Few warps can keep neither the tensor cores nor the memory busy, so several such blocks should fit.
int blocks_wanted(WarpTiling tiling) {
  return clamp((tiling.atom == Atom::kFma ? 4 : 8) * kWarpSize / tiling.threads(), 1, 4);
}

bool fits(int blocks, int shared_bytes, const Target& target) {
  return target.resident_blocks(shared_bytes) >= blocks;
}

// The width of equal pieces of `dim`, none wider than `most`.
int piece(int dim, int most, DType dtype) {
  if (dim <= most) return round_up(dim, 16);
  return round_up(ceil_div(dim, ceil_div(dim, most)), swizzle::kRowBytes / bytes_of(dtype));
}

std::vector<int> widths(DType dtype) {
  std::vector<int> found;
  for (int most = kWidest; most * bytes_of(dtype) >= swizzle::kRowBytes; most /= 2) found.push_back(most);
  return found;
}

int padded_rows(i64 rows) { return std::bit_ceil<u32>(round_up(rows, fragment::kWarpRows)); }

// How many GQA heads a forward tile packs and, unless it is one of the usual tiles, how many rows it needs.
struct ForwardRows {
  int packed_heads, rows;
};

ForwardRows forward_rows(const AttentionProblem& problem) {
  if (!problem.features.flat) {
    const int heads = problem.short_packed_gqa_heads();
    return {heads, problem.is_short() ? int(problem.queries) * heads : 0};
  }
  // A mix of prefills and decodes gets a tile between theirs.
  const int heads = problem.packed_gqa_heads(kMostShortRows);
  return {heads, problem.only_decodes() ? heads : greatest(heads, kMostShortQueries)};
}

// An 8-bit stage has half the bytes in flight, and its thread block waits while it is widened. So a tile of
// few rows gets a third stage, and smaller blocks, of which more thread blocks fit.
constexpr int kMost8BitBlockBytes = 16 << 10;
bool streams_8_bits(const AttentionProblem& problem) {
  const int rows = forward_rows(problem).rows;
  return problem.kv.is_8_bit() && rows > 0 && rows <= 2 * fragment::kWarpRows;
}

// A short problem's tile has only the warps that its rows and its copies need, and its block only the keys.
std::vector<WarpTiling> forward_tilings(const AttentionProblem& problem, Atom atom, int slice) {
  std::vector<WarpTiling> found = tilings(problem.dtype, atom, slice, 1);
  const int rows = forward_rows(problem).rows;
  if (!rows) return found;
  std::erase_if(found, [](WarpTiling tiling) { return tiling.row_tiles > 1; });
  constexpr int kMostCopiers = 4, kBytesOfACopier = 8192;
  for (WarpTiling& tiling : found) {
    tiling.warps = padded_rows(rows) / fragment::kWarpRows;
    if (!problem.ignores_capacity()) tiling.block_rows = least(tiling.block_rows, padded_rows(problem.keys));
    if (streams_8_bits(problem))
      while (tiling.block_bytes(slice) > kMost8BitBlockBytes) tiling.block_rows /= 2;
    const int copiers = std::bit_floor<u32>(least(tiling.block_bytes(slice) / kBytesOfACopier, kMostCopiers));
    // The FMA atom is compute-bound, and needs the registers for warps that multiply.
    if (atom != Atom::kFma) tiling.copying_warps = greatest(copiers - tiling.warps, 0);
  }
  return found;
}

WarpForwardConfig choose_forward(const AttentionProblem& problem, const Choice& choice, Tiles tiles) {
  const int head_dim = problem.head_dim, value_dim = problem.value_dim;
  Features features = problem.features;
  const ForwardRows shape = forward_rows(problem);
  features.packed_gqa_heads = shape.packed_heads, features.listed = tiles == Tiles::kListed;
  for (const int slice_width : widths(problem.dtype)) {
    const int slice = piece(value_dim, slice_width, problem.dtype);
    const std::vector<WarpTiling> candidates = forward_tilings(problem, choice.atom, slice);
    for (const bool resident : {true, false}) {
      for (const WarpTiling tiling : candidates) {
        // A short problem is bound by reading the keys, which each slice does again.
        const bool may_run_alone = shape.rows && tiling.block_rows == candidates.back().block_rows;
        for (const int chunk_width : widths(problem.dtype)) {
          const Chunking qk{head_dim, piece(head_dim, chunk_width, problem.dtype), resident};
          const bool one_block = problem.is_short() && problem.keys <= tiling.block_rows &&
                                 qk.chunks() == 1 && tiles == Tiles::kScheduled &&
                                 !problem.ignores_capacity();
          const bool third_stage = streams_8_bits(problem) && !one_block && qk.chunks() == 1 &&
                                   choice.target.instruction_set >= 80;
          const WarpForwardConfig config{.tiling = tiling,
                                         .qk = qk,
                                         .value_dim = value_dim,
                                         .slice = slice,
                                         .features = features,
                                         .kv = problem.kv,
                                         .split_kv = tiles == Tiles::kSplitByBlocks,
                                         .one_block = one_block,
                                         .stages = kWarpStages + third_stage};
          if (tiling.row_tiles == 2 && !resident) continue;  // Their addresses would spill.
          if (fits(may_run_alone ? 1 : blocks_wanted(tiling), config.shared_bytes(), choice.target))
            return config;
        }
      }
    }
  }
  throw std::invalid_argument("no forward kernel fits this GPU's shared memory");
}

int score_blocks(const AttentionProblem& problem, Pass pass) {
  return 1 + pass.needs_score_gradient() + problem.backward_features(pass).scale_gradient;
}

std::optional<WarpBackwardConfig> choose_whole_pass(const AttentionProblem& problem, Pass pass,
                                                    const Choice& choice) {
  if (greatest(problem.head_dim, problem.value_dim) > kWidest) return std::nullopt;
  // Only this atom has both the transposing loads and the shared memory for it.
  if (pass.accumulates_dq() && choice.atom != Atom::kAmpere) return std::nullopt;
  const Chunking qk{int(problem.head_dim), round_up(problem.head_dim, 16), true};
  const Chunking vdo{int(problem.value_dim), round_up(problem.value_dim, 16), true};
  const int columns = pass.gives_qk_gradient() * qk.chunk + pass.value_gradient * vdo.chunk;
  for (const WarpTiling tiling : tilings(problem.dtype, choice.atom, columns, score_blocks(problem, pass))) {
    const WarpBackwardConfig config{tiling,
                                    pass,
                                    qk,
                                    vdo,
                                    0,
                                    choice.target.instruction_set >= 90 ? 4 : 1,
                                    problem.backward_features(pass)};
    if (fits(blocks_wanted(tiling), config.shared_bytes(), choice.target)) return config;
  }
  return std::nullopt;
}

std::optional<WarpBackwardConfig> choose_sliced_pass(const AttentionProblem& problem, Pass pass,
                                                     const Choice& choice) {
  if (pass.query_gradient + pass.key_gradient + pass.value_gradient > 1) return std::nullopt;
  const int head_dim = problem.head_dim, value_dim = problem.value_dim;
  // The addresses of more operands, and a loop within the loop, take as many registers as this many columns.
  constexpr int kOverhead = 64;
  std::vector<int> slices = widths(problem.dtype);
  for (int& slice : slices) slice = piece(pass.value_gradient ? value_dim : head_dim, slice, problem.dtype);
  // The shift pass computes no columns, and with the scale's gradient it may need their registers.
  if (pass.gives_shift_gradient()) slices.push_back(16);
  for (const int slice : slices) {
    for (const int residents : {2, 1, 0}) {
      for (const WarpTiling tiling :
           tilings(problem.dtype, choice.atom, slice + kOverhead, score_blocks(problem, pass))) {
        for (const int chunk_width : widths(problem.dtype)) {
          const Chunking qk{head_dim, piece(head_dim, chunk_width, problem.dtype), residents >= 1};
          const Chunking vdo{value_dim, piece(value_dim, chunk_width, problem.dtype), residents == 2};
          const WarpBackwardConfig config{tiling, pass, qk, vdo, slice, 1, problem.backward_features(pass)};
          if (fits(blocks_wanted(tiling), config.shared_bytes(), choice.target)) return config;
        }
      }
    }
  }
  return std::nullopt;
}

template <class Config>
TiledKernel tiled(KernelClass kernel, const Config& config) {
  const WarpTiling tiling = config.tiling;
  kernel.config = source_of(config);
  return {.kernel = kernel,
          .stationary_rows = tiling.stationary_rows() / config.features.packed_gqa_heads,
          .block_rows = tiling.block_rows,
          .slices = config.slices(),
          .threads = tiling.threads(),
          .shared_bytes = config.shared_bytes(),
          .packed_gqa_heads = config.features.packed_gqa_heads};
}

TiledKernel warp_forward(const AttentionProblem& problem, const Choice& choice, Tiles tiles) {
  return tiled({"attention_forward_warp", "attention/warp/forward.h", "ForwardWarp"},
               choose_forward(problem, choice, tiles));
}

std::optional<TiledKernel> warp_backward(const AttentionProblem& problem, const Choice& choice, Pass pass) {
  std::optional<WarpBackwardConfig> config = choose_whole_pass(problem, pass, choice);
  if (!config) config = choose_sliced_pass(problem, pass, choice);
  if (!config) return std::nullopt;
  TiledKernel kernel =
      tiled({"attention_backward_warp", "attention/warp/backward.h", "BackwardWarp"}, *config);
  kernel.dq_accum = config->dq_accum();
  return kernel;
}

std::optional<TiledKernel> warp_short_backward(const AttentionProblem& problem, const Choice& choice) {
  if (greatest(problem.queries, problem.keys) > kMostBackwardRows) return std::nullopt;
  Features features = problem.backward_features({.query_gradient = true});
  features.sinks = problem.features.sinks;
  const int keys = padded_rows(problem.keys), head_dim = problem.head_dim, value_dim = problem.value_dim;
  const bool grouped = problem.group() > 1, has_slopes = features.has_slopes();
  const bool sums_bias = problem.shares_bias_gradients && !grouped && !has_slopes;
  const WarpShortConfig config{problem.dtype, choice.atom, padded_rows(problem.queries),
                               keys,          head_dim,    value_dim,
                               grouped,       sums_bias,   features};
  // A warp holds S and dP, then dS and a slab of dQ, then dV, and then dK. With GQA those two last
  // throughout.
  const int for_queries = greatest((2 + has_slopes) * keys, keys + least(head_dim, swizzle::kSlabColumns));
  const int columns =
      grouped ? for_queries + head_dim + value_dim : std::max({for_queries, head_dim, value_dim});
  const int accumulators = (columns + sums_bias * keys) / 2;
  const int spare = accumulator_budget(choice.atom) - accumulators;
  if ((spare < 0 && !is_always_short(problem)) || !fits(1, config.shared_bytes(), choice.target))
    return std::nullopt;
  // A thread block has one stage, so only other blocks hide its loads. Left alone, ptxas takes their
  // registers.
  const int registers = kMostRegisters - greatest(spare, 0);
  return TiledKernel{.kernel = {"attention_backward_short", "attention/warp/short_backward.h",
                                "ShortBackwardWarp", source_of(config)},
                     .stationary_rows = config.queries,
                     .block_rows = config.keys,
                     .slices = 1,
                     .threads = config.threads(),
                     .shared_bytes = config.shared_bytes(),
                     .resident = least(kRegisterFile / (registers * config.threads()),
                                       choice.target.resident_blocks(config.shared_bytes())),
                     .takes_several_examples = sums_bias};
}

void launch_warp_forward(const ForwardLaunch& given) {
  launch(given.scheduled.kernel, given.call.stream,
         WarpForwardParams{given.queries.qk.data, given.kv, given.queries.vdo.data, given.job, given.split,
                           given.unscaled_output});
}

void launch_warp_backward(const BackwardLaunch& given) {
  const Side &stationary = given.stationary, &streamed = given.streamed;
  launch(given.scheduled.kernel, given.call.stream,
         WarpBackwardParams{stationary.qk.data, stationary.vdo.data, streamed.qk.data, streamed.vdo.data,
                            stationary.extents(), streamed.extents(), given.job});
}

void launch_warp_short_backward(const BackwardLaunch& given, void* key_gradient, Extents extents) {
  const Side &queries = given.stationary, &keys = given.streamed;
  const int batches = given.call.problem.batches;
  launch(given.scheduled.kernel, given.call.stream,
         WarpShortParams{queries.qk.data, queries.vdo.data, keys.qk.data, keys.vdo.data, queries.extents(),
                         keys.extents(), given.job, key_gradient, extents, batches,
                         ceil_div(batches, given.job.schedule.batches)});
}

std::optional<TiledKernel> warp_tangent(const AttentionProblem& problem, const Choice& choice,
                                        const Tangents& tangents) {
  const int head_dim = problem.head_dim, value_dim = problem.value_dim;
  // S and dS, and then P and dP. The FMA atom's budget already leaves room for those.
  const int score_blocks = choice.atom == Atom::kFma ? 2 : 3;
  for (const int slice_width : widths(problem.dtype)) {
    const int slice = piece(value_dim, slice_width, problem.dtype);
    for (const bool resident : {true, false}) {
      for (const WarpTiling tiling : tilings(problem.dtype, choice.atom, 2 * slice, score_blocks)) {
        if (tiling.row_tiles == 2) continue;  // P and dP share the loads of V instead.
        for (const int chunk_width : widths(problem.dtype)) {
          const Chunking qk{head_dim, piece(head_dim, chunk_width, problem.dtype), resident};
          const WarpTangentConfig config{tiling, qk, value_dim, slice, problem.features, tangents};
          if (fits(blocks_wanted(tiling), config.shared_bytes(), choice.target))
            return tiled({"attention_tangent_warp", "attention/warp/tangent.h", "TangentWarp"}, config);
        }
      }
    }
  }
  return std::nullopt;
}

void launch_warp_tangent(const TangentLaunch& given) {
  launch(given.scheduled.kernel, given.call.stream,
         WarpTangentParams{given.queries.qk.data, given.keys.qk.data, given.keys.vdo.data,
                           given.d_queries.qk.data, given.d_keys.qk.data, given.d_keys.vdo.data,
                           given.d_queries.vdo.data, given.job});
}

}  // namespace

const AttentionFamily kWarpAttention{.family = &kWarp,
                                     .decodes = true,
                                     .orders_dq = false,
                                     .verdict = nullptr,
                                     .forward = warp_forward,
                                     .backward = warp_backward,
                                     .launch_forward = launch_warp_forward,
                                     .launch_backward = launch_warp_backward,
                                     .tangent = warp_tangent,
                                     .launch_tangent = launch_warp_tangent,
                                     .short_backward = warp_short_backward,
                                     .launch_short_backward = launch_warp_short_backward};

}  // namespace fmha
