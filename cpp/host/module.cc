// The Python extension: handlers to register, and the planner and the compiler, which work without a GPU.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "attention/params/band.h"
#include "base/pages.h"
#include "gemm/params/reorder.h"
#include "host/devices.h"
#include "host/operations.h"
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
      .value("int32", DType::kInt32)
      .value("float8_e4m3fn", DType::kFloat8E4M3)
      .value("float8_e5m2", DType::kFloat8E5M2);
  nb::class_<Device>(m, "Device")
      .def(nb::init<int, int, int, int, int>(), "compute_capability"_a, "multiprocessors"_a,
           "shared_bytes_per_block"_a, "l2_bytes"_a, "largest_cluster"_a = Device{}.largest_cluster)
      .def_ro("compute_capability", &Device::compute_capability)
      .def_ro("multiprocessors", &Device::multiprocessors)
      .def_ro("shared_bytes_per_block", &Device::shared_bytes_per_block)
      .def_ro("l2_bytes", &Device::l2_bytes)
      .def_ro("largest_cluster", &Device::largest_cluster);
  nb::class_<Choice>(m, "Choice")
      .def_prop_ro("family", [](const Choice& choice) { return choice.family->name; })
      .def_prop_ro("instruction", &Choice::instruction)
      .def_ro("reason", &Choice::reason);
  nb::class_<KernelPlan>(m, "KernelPlan")
      .def_ro("name", &KernelPlan::name)
      .def_ro("source", &KernelPlan::source)
      .def_ro("architecture", &KernelPlan::architecture)
      .def_ro("blocks", &KernelPlan::blocks)
      .def_ro("threads", &KernelPlan::threads)
      .def_ro("shared_bytes", &KernelPlan::shared_bytes);
  m.attr("UNLIMITED_WINDOW") = Band::kUnlimited;
  m.attr("MAX_LENGTH") = kMaxLength;
  m.attr("ALWAYS_SHORT") = kAlwaysShort;
  m.attr("MOST_REORDERED_INPUTS") = ReorderConfig::kMostColumns;
  m.def("forcible_names", &forcible_names);
  m.def("described_devices", &described_devices, nb::rv_policy::copy);
}

void bind_operations(nb::module_& m) {
  nb::class_<Operand>(m, "Operand")
      .def_ro("name", &Operand::name)
      .def_ro("axes", &Operand::axes)
      .def_ro("broadcasts", &Operand::broadcasts)
      .def_prop_ro("announced_by",
                   [](const Operand& row) { return row.announced_by ? row.announced_by : ""; });
  nb::class_<Operation>(m, "Operation")
      .def_ro("target", &Operation::target)
      .def_ro("attributes", &Operation::attributes)
      .def_prop_ro("operands", [](const Operation& operation) {
        std::vector<Operand> rows(operation.operands.begin(), operation.operands.end());
        std::erase_if(rows, [&](const Operand& row) { return row.backward_only && !operation.is_backward; });
        return rows;
      });
  m.attr("ONE_DEVICE_SUFFIX") = kOneDeviceSuffix;
  m.def("operation", &operation_named, nb::rv_policy::reference);
  m.def("handlers", [] {
    std::map<std::string, nb::dict> stages;
    for (const auto& [target, handlers] : handlers_by_target()) {
      stages[target]["initialize"] = nb::capsule(handlers.initialize);
      stages[target]["execute"] = nb::capsule(handlers.execute);
    }
    return stages;
  });
}

// A negative dim is a symbol, as in Size.
void make_array_type(Array* self, std::vector<i64> dims, int value_bytes, std::optional<DType> dtype) {
  new (self) Array{nullptr, value_bytes, dtype, dims};
  const auto is_symbol = [](i64 dim) { return dim < 0; };
  if (std::ranges::any_of(dims, is_symbol)) self->symbolic_dims.assign(dims.begin(), dims.end());
  std::ranges::replace_if(self->dims, is_symbol, 2);
}

DryRun dry_run(const std::string& target, std::vector<Array> operands, std::vector<Array> results,
               const std::map<std::string, nb::object>& attributes, std::optional<Device> device, int devices,
               int pieces) {
  const auto read_attribute = [&](std::string_view name, AttributeField field) {
    const auto found = attributes.find(std::string(name));
    return found == attributes.end() ||
           std::visit([&](auto* value) { return nb::try_cast(found->second, *value); }, field);
  };
  DryRun found{device, devices, pieces};
  operation_named(target).run({operands, results, read_attribute, nullptr, true, &found});
  return found;
}

void bind_dry_run(nb::module_& m) {
  nb::class_<Array>(m, "ArrayType")
      .def("__init__", &make_array_type, "dims"_a, "value_bytes"_a, "dtype"_a.none());
  nb::class_<Size>(m, "Size")
      .def_ro("value", &Size::value)
      .def_ro("operation", &Size::operation)
      .def_ro("operands", &Size::operands);
  nb::class_<DryRun>(m, "DryRun")
      .def_ro("scratch_bytes", &DryRun::scratch_bytes)
      .def_ro("result_splits", &DryRun::result_splits)
      .def_ro("choice", &DryRun::choice)
      .def_ro("kernels", &DryRun::kernels);
  m.def("dry_run", &dry_run, "target"_a, "operands"_a, "results"_a, "attributes"_a, "device"_a = nb::none(),
        "devices"_a = 1, "pieces"_a = 1);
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

}  // namespace
}  // namespace fmha

NB_MODULE(_extension, m) {
  nanobind::set_leak_warnings(false);  // A plan that is still alive at exit is no fault.
  fmha::bind_planner(m);
  fmha::bind_operations(m);
  fmha::bind_dry_run(m);
  fmha::bind_compiler(m);
  fmha::bind_disk_cache(m);
  fmha::bind_driver(m);
}
