#include "runtime/driver.h"

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "runtime/library.h"
#include "runtime/once_map.h"

namespace fmha::runtime {
namespace {

// Values from the driver's stable ABI, written out so that the build needs no cuda.h.
enum DeviceAttribute {
  kMultiprocessorCount = 16,
  kL2CacheSize = 38,
  kComputeCapabilityMajor = 75,
  kComputeCapabilityMinor = 76,
  kMaxSharedMemoryPerBlockOptin = 97,
};
constexpr int kMaxDynamicSharedSizeBytes = 8, kProgrammaticStreamSerialization = 6;
constexpr int kInterleaveNone = 0, kSwizzleNone = 0, kSwizzle64B = 2, kSwizzle128B = 3, kL2PromotionNone = 0,
              kL2Promotion128B = 2, kFillZeros = 0;

// For the cluster occupancy query. The driver JIT-compiles PTX, so it needs no entry in the kernel cache.
constexpr char kEmptyKernel[] =
    ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n";

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  int blocks[3], threads[3], shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  int attribute_count;
};

const Library& driver() {
  static const Library library("libcuda.so.1");
  return library;
}

// A driver function whose failure throws.
template <class... Arguments>
class Call {
 public:
  explicit Call(const char* name) : name_(name), function_(driver().function<int(Arguments...)>(name)) {}

  void operator()(Arguments... arguments) const {
    const int status = function_(arguments...);
    if (status == 0) return;
    const char* text = "unknown error";
    driver().function<int(int, const char**)>("cuGetErrorString")(status, &text);
    throw std::runtime_error(std::string(name_) +
                             " failed: " + (text ? text : "error " + std::to_string(status)));
  }

 private:
  const char* name_;
  int (*function_)(Arguments...);
};

}  // namespace

u64 current_context_id() {
  static const Call<void*, u64*> get_id("cuCtxGetId");
  u64 id;
  get_id(nullptr, &id);
  return id;
}

Device current_device() {
  static const Call<int*> get_device("cuCtxGetDevice");
  int device;
  get_device(&device);
  return describe_device(device);
}

// Asks about blocks that each take all of an SM's shared memory, so the answer holds for smaller ones too.
int current_largest_cluster() {
  static const Call<int*, Function, const LaunchConfig*> get_size("cuOccupancyMaxPotentialClusterSize");
  static auto& sizes = *new OnceMap<u64, int>;
  return sizes.get(current_context_id(), [] {
    const Device device = current_device();
    const int shared_bytes = device.shared_bytes_per_block;
    const LaunchConfig config{
        {device.largest_cluster, 1, 1}, {kWarpSize, 1, 1}, shared_bytes, nullptr, nullptr, 0};
    int size;
    get_size(&size, load_function(kEmptyKernel, "empty", shared_bytes), &config);
    return std::clamp(size, 1, device.largest_cluster);
  });
}

int driver_version() {
  static const Call<int*> get_version("cuDriverGetVersion");
  int version;
  get_version(&version);
  return version;
}

std::vector<std::string> device_names() {
  static const Call<u32> initialize("cuInit");
  static const Call<int*> get_count("cuDeviceGetCount");
  static const Call<char*, int, int> get_name("cuDeviceGetName");
  initialize(0);
  int count;
  get_count(&count);
  std::vector<std::string> names;
  for (int device = 0; device < count; ++device) {
    char name[256] = {};
    get_name(name, sizeof name - 1, device);
    names.push_back(name);
  }
  return names;
}

Device describe_device(int device) {
  static const Call<int*, int, int> get_attribute("cuDeviceGetAttribute");
  const auto attribute = [device](DeviceAttribute which) {
    int value;
    get_attribute(&value, which, device);
    return value;
  };
  return {.compute_capability = attribute(kComputeCapabilityMajor) * 10 + attribute(kComputeCapabilityMinor),
          .multiprocessors = attribute(kMultiprocessorCount),
          .shared_bytes_per_block = attribute(kMaxSharedMemoryPerBlockOptin),
          .l2_bytes = attribute(kL2CacheSize)};
}

int largest_cluster(int device) {
  static const Call<void**, int> retain("cuDevicePrimaryCtxRetain");
  static const Call<void*> push("cuCtxPushCurrent_v2");
  static const auto pop = driver().function<int(void**)>("cuCtxPopCurrent_v2");
  void* context;
  retain(&context, device);
  push(context);
  const std::unique_ptr<void*, int (*)(void**)> pushed(&context, pop);
  return current_largest_cluster();
}

Function load_function(const std::string& cubin, const std::string& name, int shared_bytes) {
  static const Call<void**, const void*> load_module("cuModuleLoadData");
  static const Call<Function*, void*, const char*> get_function("cuModuleGetFunction");
  static const Call<Function, int, int> set_attribute("cuFuncSetAttribute");
  void* module;
  Function function;
  load_module(&module, cubin.data());
  get_function(&function, module, name.c_str());
  set_attribute(function, kMaxDynamicSharedSizeBytes, shared_bytes);
  return function;
}

void launch(Function function, Launch shape, Stream stream, const void* params) {
  static const Call<const LaunchConfig*, Function, const void**, void**> launch_kernel("cuLaunchKernelEx");
  const LaunchAttribute overlap{kProgrammaticStreamSerialization, {1}};
  const LaunchConfig config{
      {shape.blocks, 1, 1},   {shape.threads, 1, 1}, shape.shared_bytes, stream, &overlap,
      shape.overlaps_previous};
  launch_kernel(&config, function, &params, nullptr);
}

void clear_bytes(void* first, size_t count, Stream stream) {
  static const Call<void*, unsigned char, size_t, Stream> set_bytes("cuMemsetD8Async");
  set_bytes(first, 0, count, stream);
}

TensorMap make_tensor_map(const void* data, ArrayShape shape, Box box, bool ragged) {
  static const Call<TensorMap*, int, u32, const void*, const i64*, const i64*, const int*, const int*, int,
                    int, int, int>
      encode("cuTensorMapEncodeTiled");
  const Extents& extents = shape.extents;
  const i64 vector_bytes = shape.columns * box.value_bytes, row_bytes = extents.row_stride * vector_bytes;
  const i64 sizes[] = {shape.columns, ragged ? extents.index(shape.batches, 1, 0) : shape.heads,
                       ragged ? MapRows::kEnd : shape.rows, ragged ? MapRows::kEnd + 1 : shape.batches};
  const i64 strides[] = {
      ragged ? vector_bytes : extents.head_stride * vector_bytes, row_bytes,
      ragged ? MapRows::ragged_batch_stride(row_bytes) : extents.batch_stride * vector_bytes};
  const int box_sizes[] = {box.columns, box.heads, box.rows, 1}, steps[] = {1, 1, 1, 1};
  // CUtensorMapDataType: UINT8 = 0, UINT16 = 1, UINT32 = 2, TFLOAT32 = 11.
  const int type = box.rounds_to_tf32 ? 11 : box.value_bytes / 2;
  const int swizzle = !box.swizzled ? kSwizzleNone : box.row_bytes() == 64 ? kSwizzle64B : kSwizzle128B;
  TensorMap map;
  encode(&map, type, 4, data, sizes, strides, box_sizes, steps, kInterleaveNone, swizzle,
         box.fetches_lines ? kL2Promotion128B : kL2PromotionNone, kFillZeros);
  return map;
}

}  // namespace fmha::runtime
