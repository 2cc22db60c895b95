// The Python extension: handlers to register, and the planner and the compiler, which work without a GPU.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/pages.h"
#include "ffi/call.h"
#include "ffi/handlers.h"
#include "plan/backward.h"
#include "plan/dense.h"
#include "plan/devices.h"
#include "plan/forward.h"
#include "plan/product.h"
#include "runtime/kernels.h"

namespace fmha {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using Path = std::filesystem::path;

nb::dict stages(Handlers handlers) {
  nb::dict result;
  result["initialize"] = nb::capsule(reinterpret_cast<void*>(handlers.initialize));
  result["execute"] = nb::capsule(reinterpret_cast<void*>(handlers.execute));
  return result;
}

void bind_planner(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("float32", DType::kFloat32)
      .value("float64", DType::kFloat64)
      .value("int8", DType::kInt8)
      .value("int32", DType::kInt32);
  nb::class_<Device>(m, "Device")
      .def(nb::init<int, int, int, int>(), "compute_capability"_a, "multiprocessors"_a,
           "shared_bytes_per_block"_a, "l2_bytes"_a)
      .def_ro("compute_capability", &Device::compute_capability)
      .def_ro("shared_bytes_per_block", &Device::shared_bytes_per_block);
  nb::class_<PairShape>(m, "PairShape").def(nb::init<>()).def(nb::init<i64, i64, i64, i64>());
  nb::class_<ModCode>(m, "ModCode")
      .def(nb::init<std::string, std::string, std::string, std::string>(), "score"_a, "slope"_a,
           "gradients"_a, "mask"_a);
  nb::class_<ExtraShapes>(m, "ExtraShapes")
      .def(nb::init<i64, i64, bool, bool, bool, bool, bool, bool, PairShape, PairShape, DType, bool, i64,
                    ModCode>(),
           "window_left"_a = Band::kUnlimited, "window_right"_a = Band::kUnlimited, "bounds"_a = false,
           "segments"_a = false, "softcap"_a = false, "alibi"_a = false, "sinks"_a = false,
           "dropout"_a = false, "mask"_a = PairShape{}, "bias"_a = PairShape{},
           "bias_dtype"_a = DType::kFloat32, "bias_gradient"_a = false, "page_size"_a = 0,
           "mods"_a = ModCode{});
  nb::class_<AttentionProblem>(m, "AttentionProblem")
      .def(nb::init<DType, i64, i64, i64, i64, i64, i64, i64, bool, bool, bool, std::string, ExtraShapes,
                    bool, int>(),
           "dtype"_a, "batches"_a, "queries"_a, "keys"_a, "query_heads"_a, "key_heads"_a, "head_dim"_a,
           "value_dim"_a, "causal"_a, "reproducible"_a, "full_precision"_a, "forced"_a,
           "extras"_a = ExtraShapes{}, "shares_operands"_a = false, "batch_runs"_a = 0)
      .def("check_supported", [](const AttentionProblem& problem) { check_supported(problem); });
  nb::class_<Choice>(m, "Choice")
      .def_prop_ro("family", &Choice::family_name)
      .def_prop_ro("atom", &Choice::atom_name)
      .def_ro("reason", &Choice::reason);
  nb::class_<KernelPlan>(m, "KernelPlan")
      .def_ro("name", &KernelPlan::name)
      .def_ro("source", &KernelPlan::source)
      .def_ro("architecture", &KernelPlan::architecture)
      .def_ro("blocks", &KernelPlan::blocks)
      .def_ro("threads", &KernelPlan::threads)
      .def_ro("shared_bytes", &KernelPlan::shared_bytes);
  nb::class_<BackwardBuffers>(m, "BackwardBuffers")
      .def_ro("parts", &BackwardBuffers::parts)
      .def_ro("scratch_bytes", &BackwardBuffers::scratch_bytes);
  m.attr("UNLIMITED_WINDOW") = Band::kUnlimited;
  m.attr("MAX_LENGTH") = kMaxLength;
  m.attr("PAGE_SIZE_STEP") = kPageSizeStep;
  m.attr("MOST_SHORT_QUERIES") = kMostShortQueries;
  m.attr("MOST_SPLIT_BYTES") = kMostSplitBytes;
  m.attr("FORCIBLE_NAMES") = forcible_names();
  m.def("batch_runs", [](const std::vector<i64>& own, const std::vector<i64>& batch) {
    return batch_map(own, batch).run_count();
  });
  m.def("described_devices", &described_devices, nb::rv_policy::copy);
  m.def("describe_device", &runtime::describe_device);
  m.def("dispatch", nb::overload_cast<const AttentionProblem&, const Device&>(&dispatch));
  m.def("forward_scratch_bytes", &forward_scratch_bytes);
  m.def("backward_buffers", &backward_buffers);
  m.def("forward_kernels", [](const AttentionProblem& problem, const Device& device) {
    return plan_forward(problem, device).kernels();
  });
  m.def("backward_kernels", [](const AttentionProblem& problem, const Device& device) {
    return plan_backward(problem, device).kernels();
  });
}

void bind_product_planner(nb::module_& m) {
  nb::class_<ProductProblem>(m, "ProductProblem")
      .def(nb::init<DType, i64, i64, i64, i64, int, bool, bool, DType, i64, i64, bool, std::string, int>(),
           "dtype"_a, "batches"_a, "tokens"_a, "depth"_a, "results"_a, "bits"_a, "has_table"_a,
           "has_offsets"_a, "scale_dtype"_a, "block_size"_a, "skew"_a, "transposed"_a, "forced"_a,
           "batch_runs"_a = 0);
  m.def("product_scratch_bytes", &product_scratch_bytes);
  m.def("product_kernels", [](const ProductProblem& problem, const Device& device) {
    return plan_product(problem, device).kernels();
  });
  nb::class_<DenseProblem>(m, "DenseProblem")
      .def(nb::init<DType, DType, i64, i64, i64, i64, bool, bool, bool, std::string>(), "dtype"_a,
           "result_dtype"_a, "batches"_a, "rows"_a, "columns"_a, "depth"_a, "transpose_a"_a, "transpose_b"_a,
           "full_precision"_a, "forced"_a)
      .def("check_supported", [](const DenseProblem& problem) { check_supported(problem); });
  m.def("dense_kernel",
        [](const DenseProblem& problem, const Device& device) { return plan_dense(problem, device).kernel; });
}

void bind_compiler(nb::module_& m) {
  nb::class_<runtime::CompilerPaths>(m, "CompilerPaths")
      .def(nb::init<Path, Path, Path>(), "nvrtc"_a, "headers"_a, "cache"_a);
  nb::class_<runtime::Binary>(m, "Binary")
      .def_prop_ro(
          "cubin",
          [](const runtime::Binary& binary) { return nb::bytes(binary.cubin.data(), binary.cubin.size()); })
      .def_ro("log", &runtime::Binary::log);
  nb::class_<runtime::Compiler>(m, "Compiler")
      .def(nb::init<const runtime::CompilerPaths&>())
      .def("compile", &runtime::Compiler::compile, "source"_a, "architecture"_a,
           nb::call_guard<nb::gil_scoped_release>());
  m.def("set_compiler_paths", &runtime::set_compiler_paths);
}

}  // namespace
}  // namespace fmha

NB_MODULE(_extension, m) {
  nanobind::set_leak_warnings(false);  // A plan that is still alive at exit is no fault.
  fmha::bind_planner(m);
  fmha::bind_product_planner(m);
  fmha::bind_compiler(m);
  m.def("attention_forward_handlers", [] { return fmha::stages(fmha::attention_forward_handlers()); });
  m.def("attention_backward_handlers", [] { return fmha::stages(fmha::attention_backward_handlers()); });
  m.def("quantized_product_handlers", [] { return fmha::stages(fmha::quantized_product_handlers()); });
  m.def("dense_product_handlers", [] { return fmha::stages(fmha::dense_product_handlers()); });
}
