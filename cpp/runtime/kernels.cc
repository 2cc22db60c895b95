#include "runtime/kernels.h"

namespace fmha::runtime {
namespace {

CompilerPaths compiler_paths;

// This and the maps below are never destroyed: XLA's threads may still be running when the process exits.
Compiler& compiler() {
  static auto& only = *new Compiler(compiler_paths);
  return only;
}

}  // namespace

void set_compiler_paths(CompilerPaths paths) { compiler_paths = std::move(paths); }

Function get_kernel(const std::string& source, const std::string& architecture, const std::string& name,
                    int shared_bytes) {
  static auto& functions = *new OnceMap<std::pair<u64, std::string>, Function>;
  return functions.get({current_context_id(), source}, [&] {
    return load_function(compiler().compile(source, architecture).cubin, name, shared_bytes);
  });
}

std::future<void> compile_ahead(const std::string& source, const std::string& architecture) {
  static auto& started = *new OnceMap<std::string, bool>;
  std::future<void> done;
  started.get(source, [&] {
    done = std::async(std::launch::async, [=] { compiler().compile(source, architecture); });
    return true;
  });
  return done;
}

}  // namespace fmha::runtime
