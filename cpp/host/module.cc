// The Python extension: handlers to register, and the planner and the compiler, which work without a GPU.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "attention/host/key_center.h"
#include "attention/host/plan/backward.h"
#include "attention/host/plan/forward.h"
#include "base/pages.h"
#include "gemm/host/dense.h"
#include "gemm/host/quantized.h"
#include "host/call.h"
#include "host/devices.h"
#include "host/handlers.h"
#include "runtime/kernels.h"

namespace fmha {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using Path = std::filesystem::path;

void bind_planner(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("float32", DType::kFloat32)
      .value("float64", DType::kFloat64)
      .value("int8", DType::kInt8)
      .value("int32", DType::kInt32);
  nb::class_<Device>(m, "Device")
      .def(nb::init<int, int, int, int, int>(), "compute_capability"_a, "multiprocessors"_a,
           "shared_bytes_per_block"_a, "l2_bytes"_a, "largest_cluster"_a = Device{}.largest_cluster)
      .def_ro("compute_capability", &Device::compute_capability)
      .def_ro("multiprocessors", &Device::multiprocessors)
      .def_ro("shared_bytes_per_block", &Device::shared_bytes_per_block)
      .def_ro("l2_bytes", &Device::l2_bytes)
      .def_ro("largest_cluster", &Device::largest_cluster);
  nb::class_<PairShape>(m, "PairShape").def(nb::init<>()).def(nb::init<i64, i64, i64, i64>());
  nb::class_<ModCode>(m, "ModCode")
      .def(nb::init<std::string, std::string, std::string, std::string>(), "score"_a, "slope"_a,
           "gradients"_a, "mask"_a);
  nb::class_<ExtraShapes>(m, "ExtraShapes")
      .def(nb::init<i64, i64, bool, bool, bool, bool, bool, bool, PairShape, PairShape, DType, bool, i64,
                    ModCode, bool, bool, bool, bool>(),
           "window_left"_a = Band::kUnlimited, "window_right"_a = Band::kUnlimited, "bounds"_a = false,
           "segments"_a = false, "softcap"_a = false, "alibi"_a = false, "sinks"_a = false,
           "dropout"_a = false, "mask"_a = PairShape{}, "bias"_a = PairShape{},
           "bias_dtype"_a = DType::kFloat32, "bias_gradient"_a = false, "page_size"_a = 0,
           "mods"_a = ModCode{}, "traced_scale"_a = false, "centers_keys"_a = false,
           "scale_gradient"_a = false, "key_flags"_a = false);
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
      .def_ro("parts", &BackwardBuffers::splits)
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
  m.def("dispatch", nb::overload_cast<const AttentionProblem&, const Device&>(&dispatch));
  m.def("forward_scratch_bytes", &forward_scratch_bytes);
  m.def("backward_buffers", &backward_buffers);
  m.def("forward_kernels", [](const AttentionProblem& problem, const Device& device) {
    return plan_forward(problem, device).kernels();
  });
  m.def("backward_kernels", [](const AttentionProblem& problem, const Device& device) {
    return plan_backward(problem, device).kernels();
  });
  m.def("key_center_kernel", [](DType dtype, i64 heads, i64 head_dim, i64 keys, const Device& device) {
    return plan_key_center({dtype, heads, head_dim, key_groups(keys)}, device).kernel;
  });
  m.def("shift_gradient_kernels", [](const AttentionProblem& problem, const Device& device) {
    return plan_shift_gradient(problem, device).kernels();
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
  nb::class_<runtime::CachePolicy>(m, "CachePolicy")
      .def(nb::init<int64_t, bool>(), "most_bytes"_a = runtime::CachePolicy{}.most_bytes,
           "required"_a = false)
      .def_ro("most_bytes", &runtime::CachePolicy::most_bytes)
      .def_ro("required", &runtime::CachePolicy::required);
  nb::class_<runtime::Nvrtc>(m, "Nvrtc")
      .def_prop_ro("identity", &runtime::Nvrtc::identity)
      .def("check_target", &runtime::Nvrtc::check_target)
      .def("check_driver", &runtime::Nvrtc::check_driver);
  nb::class_<runtime::Binary>(m, "Binary")
      .def_prop_ro(
          "cubin",
          [](const runtime::Binary& binary) { return nb::bytes(binary.cubin.data(), binary.cubin.size()); })
      .def_ro("log", &runtime::Binary::log)
      .def_ro("from_disk", &runtime::Binary::from_disk);
  nb::class_<runtime::Compiler>(m, "Compiler")
      .def(nb::init<const runtime::CompilerPaths&, const runtime::CachePolicy&>(), "paths"_a,
           "policy"_a = runtime::CachePolicy{})
      .def_prop_ro("nvrtc", &runtime::Compiler::nvrtc)
      .def("compile", &runtime::Compiler::compile, "source"_a, "architecture"_a,
           nb::call_guard<nb::gil_scoped_release>());
  m.def("set_compiler_paths", &runtime::set_compiler_paths);
  m.def("set_cache_policy", &runtime::set_cache_policy);
}

void bind_disk_cache(nb::module_& m) {
  using runtime::DiskCache;
  nb::class_<DiskCache::Contents>(m, "CacheContents")
      .def_ro("entries", &DiskCache::Contents::entries)
      .def_ro("bytes", &DiskCache::Contents::bytes)
      .def_ro("untrusted", &DiskCache::Contents::untrusted);
  nb::class_<DiskCache>(m, "DiskCache")
      .def(nb::init<Path, int64_t>(), "directory"_a, "most_bytes"_a)
      .def("check_writable", &DiskCache::check_writable)
      .def("contents", &DiskCache::contents)
      .def("clear", &DiskCache::clear);
}

void bind_driver(nb::module_& m) {
  m.def("driver_version", &runtime::driver_version);
  m.def("device_names", &runtime::device_names);
  m.def("describe_device", &runtime::describe_device);
  m.def("largest_cluster", &runtime::largest_cluster);
  m.def("load_kernel", [](const std::string& source, const std::string& architecture,
                          const std::string& name) { runtime::get_kernel(source, architecture, name, 0); });
}

void bind_handlers(nb::module_& m) {
  m.def("handlers", [] {
    std::map<std::string, nb::dict> stages;
    for (const auto& [target, handlers] : handlers_by_target()) {
      stages[target]["initialize"] = nb::capsule(reinterpret_cast<void*>(handlers.initialize));
      stages[target]["execute"] = nb::capsule(reinterpret_cast<void*>(handlers.execute));
    }
    return stages;
  });
  nb::class_<Array>(m, "ArrayType")
      .def(
          "__init__",
          [](Array* self, std::vector<i64> dims, int value_bytes, std::optional<DType> dtype) {
            new (self) Array{nullptr, value_bytes, dtype, std::move(dims)};
          },
          "dims"_a, "value_bytes"_a, "dtype"_a.none());
  m.def("kernels_of_call", &kernels_of_call);
}

}  // namespace
}  // namespace fmha

NB_MODULE(_extension, m) {
  nanobind::set_leak_warnings(false);  // A plan that is still alive at exit is no fault.
  fmha::bind_planner(m);
  fmha::bind_product_planner(m);
  fmha::bind_compiler(m);
  fmha::bind_disk_cache(m);
  fmha::bind_driver(m);
  fmha::bind_handlers(m);
}
