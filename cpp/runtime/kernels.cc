#include "runtime/kernels.h"

namespace fmha::runtime {
namespace {

CompilerPaths compiler_paths;

}  // namespace

void set_compiler_paths(CompilerPaths paths) { compiler_paths = std::move(paths); }

Function get_kernel(const std::string& source, const std::string& architecture, const std::string& name,
                    int shared_bytes) {
  // Never destroyed: XLA's threads may still be running when the process exits.
  static auto& compiler = *new Compiler(compiler_paths);
  static auto& functions = *new OnceMap<std::pair<u64, std::string>, Function>;
  return functions.get({current_context_id(), source}, [&] {
    return load_function(compiler.compile(source, architecture).cubin, name, shared_bytes);
  });
}

}  // namespace fmha::runtime
