// Which dense GEMMs the sm90 kernel takes, their tile sizes, and their launch.
#include "gemm/sm90/host/family.h"
#include "host/launch.h"

namespace fmha {
namespace {

// Where the warp kernel was measured to be faster in TF32 and int8: its tiles go down to 64 x 64, it
// transposes nothing, and the host makes no tensor maps for it.
bool is_too_small(const DenseProblem& p, const DenseConfig& config) {
  const int bytes = bytes_of(p.a_dtype);
  if (bytes == 2 || p.is_float8() || p.forced == kSm90.name) return false;
  const bool gathers_a = !config.a.suits_wgmma(), gathers_b = !config.b.suits_wgmma();
  const double results = double(p.batches) * p.m * p.n, k_bytes = p.k * bytes;
  const bool is_thin = (gathers_a && p.m <= 64) || (gathers_b && p.n <= 64);
  const bool waits_for_transposes = gathers_a && gathers_b && results * bytes <= 1 << 21;
  const bool waits_for_host = k_bytes <= 2048 && results <= 1 << 21 && results * k_bytes <= 1 << 30;
  return is_thin || waits_for_transposes || waits_for_host;
}

}  // namespace

Verdict sm90_dense_verdict(const DenseProblem& problem) {
  const int bytes = bytes_of(problem.a_dtype);
  if (bytes == 8) return {&kSm90, false, "the sm90 kernel takes no float64"};
  if (problem.full_precision && (bytes == 4 || problem.is_float8()))
    return {&kSm90, false, "the sm90 kernel takes float32 and FP8 only below precision=\"highest\""};
  const DenseConfig config = problem.config({}, {});
  if (least(config.a.copy_bytes, config.b.copy_bytes) < 16) {
    return {&kSm90, false,
            "the sm90 kernel takes rows of a multiple of " + std::to_string(16 / bytes) +
                " values of this dtype"};
  }
  if (is_too_small(problem, config)) return {&kSm90, false, "the warp kernel is faster at this size"};
  const std::string values = bytes == 4 ? "rounded to TF32" : std::to_string(8 * bytes) + "-bit";
  return {&kSm90, true, "and the values are " + values + ", in aligned rows"};
}

DensePlan plan_sm90_dense(const DenseProblem& problem, const Choice& choice, const Device& device) {
  DenseConfig untiled = problem.config({}, {});
  const bool swaps = untiled.swaps_operands();
  // Beside 16-bit MMAs the stores take too little time to gain by staging.
  untiled.stages_result =
      bytes_of(problem.a_dtype) != 2 && !swaps && problem.n * bytes_of(problem.result_dtype) % 16 == 0;
  const int other_bytes = untiled.staging_bytes() + sm90::kControlBytes;

  std::vector<TileShape> tiles;
  for (const int width : {256, 128, 64}) {
    const bool has_whole_boxes = swaps || !untiled.b.mn_major || width >= untiled.b.box().columns;
    if (has_whole_boxes) tiles.push_back(swaps ? TileShape{width, 128} : TileShape{128, width});
  }
  // Narrow tiles leave room for more stages, which was measured to gain only in TF32.
  const int most_stages = problem.a_dtype == DType::kFloat32 ? 8 : 4;
  DenseConfig config =
      fastest_config(problem, choice, device, tiles, choice.target.shared_bytes - other_bytes, most_stages);
  config.stages_result = untiled.stages_result;
  const Schedule schedule = problem.schedule(config);
  return {choice, config, schedule,
          instantiate({"dense_gemm_sm90", "gemm/sm90/dense.h", "DenseGemmSm90", source_of(config)},
                      choice.target, least(schedule.size(), device.multiprocessors),
                      sm90::threads(config.kConsumers), config.stages * config.stage_bytes() + other_bytes)};
}

void launch_sm90_dense(const Call& call, const DensePlan& plan, const DenseParams<GlobalMatrix>& params) {
  const DenseConfig& config = plan.config;
  const DenseJob& job = params.job;
  int stage_bytes = 0;
  const auto operand = [&](const GlobalMatrix& x, DenseOperand tile) {
    Box box = tile.box();
    // TMA is slow to fill rows with zeros. The rest of the stage is stale, but its results are not stored.
    if (!tile.mn_major) box.rows = least(box.rows, x.rows);
    stage_bytes += tile.boxes() * box.bytes();
    box.rounds_to_tf32 = tile.dtype == DType::kFloat32;
    return mapped(x, box);
  };
  const MappedMatrix a = operand(params.a, config.a), b = operand(params.b, config.b);
  TensorMap result{};
  if (config.stages_result) {
    const int bytes = bytes_of(config.epilogue.result_dtype);
    result = runtime::make_tensor_map(job.result, {job.schedule.batches, job.m, 1, job.n},
                                      {fragment::kWarpRows, swizzle::slab_columns(bytes), bytes, true});
  }
  launch(plan.kernel, call.stream, Sm90DenseParams{{a, b, job}, result, stage_bytes});
}

}  // namespace fmha
