// Stands in for cpp/runtime: kernels are compiled by the host's compiler, and run on fibers.
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "fibers.h"
#include "host/devices.h"
#include "runtime/kernels.h"

namespace fmha::runtime {

using Thread = void(const void*);

// The working directory has the `compile` script, and keeps the libraries.
Function get_kernel(const std::string& source, const std::string&, const std::string& name, int) {
  const std::filesystem::path library = std::filesystem::absolute(Digest().add(source).hex() + ".so");
  if (!std::filesystem::exists(library)) {
    const std::string draft = "draft-" + std::to_string(getpid());
    std::ofstream(draft + ".cc") << source << "extern \"C\" void run_thread(const void* params) { " << name
                                 << "(*static_cast<const Kernel::Params*>(params)); }\n";
    if (system(("./compile " + draft + ".cc -o " + draft).c_str()) != 0)
      throw std::runtime_error("cannot compile " + source);
    std::filesystem::rename(draft, library);
  }
  return reinterpret_cast<Function>(Library(library).function<Thread>("run_thread"));
}

void launch(Function function, Launch shape, Stream, const void* params) {
  standin::run_grid(reinterpret_cast<Thread*>(function), params, shape.blocks, shape.threads,
                    shape.shared_bytes);
}

void clear_bytes(void* first, size_t count, Stream) { memset(first, 0, count); }

u64 current_context_id() { return 0; }
Device current_device() { return described_devices().at("sm_90"); }
int current_largest_cluster() { return current_device().largest_cluster; }
std::future<void> compile_ahead(const std::string&, const std::string&) { return {}; }

TensorMap make_tensor_map(const void*, ArrayShape, Box, bool) {
  throw std::runtime_error("the stand-in runs the warp family only");
}

}  // namespace fmha::runtime
