#include "runtime/nvrtc.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace fmha::runtime {

template <class... Arguments>
void Nvrtc::call(const char* name, Arguments... arguments) const {
  if (const int status = library_.function<int(Arguments...)>(name)(arguments...)) {
    throw std::runtime_error(
        std::string(name) + " failed: " + library_.function<const char*(int)>("nvrtcGetErrorString")(status));
  }
}

Nvrtc::Nvrtc(const std::filesystem::path& library) : library_(library) {
  int minor;
  call("nvrtcVersion", &major_, &minor);
  const std::string version = std::to_string(major_) + "." + std::to_string(minor);
  if (std::pair(major_, minor) < std::pair(12, 8)) {
    throw std::runtime_error("NVRTC " + version + " at " + library.string() +
                             " is too old: the kernels need 12.8 or later; install jax_fmha with its cuda13 "
                             "or cuda12 extra, which brings a newer one");
  }
  // The version has no patch number, so the file's size stands in for one.
  identity_ = "NVRTC " + version + " (" + std::to_string(std::filesystem::file_size(library)) + " bytes)";
  // NVRTC dlopens this by its bare name, which the loader cannot resolve in some of its wheels.
  dlopen((library.parent_path() / ("libnvrtc-builtins.so." + version)).c_str(), RTLD_NOW);
}

void Nvrtc::check_target(const std::string& architecture) const {
  int count;
  call("nvrtcGetNumSupportedArchs", &count);
  std::vector<int> known(count);
  call("nvrtcGetSupportedArchs", known.data());
  const int wanted = std::stoi(architecture.substr(std::size("sm")));
  if (std::ranges::count(known, wanted)) return;
  throw std::runtime_error(identity_ + " cannot compile for " + architecture +
                           (wanted < known.front()
                                ? "; GPUs before sm_75 need the cuda12 extra, with no NVRTC 13 beside it"
                                : "; install a newer NVRTC"));
}

// A cubin loads on every driver of its compiler's major release, and on later ones.
void Nvrtc::check_driver(int version) const {
  const int driver_major = version / 1000;
  if (driver_major >= major_) return;
  throw std::runtime_error(
      identity_ + " is too new for the driver, which supports CUDA " + std::to_string(driver_major) + "." +
      std::to_string(version % 1000 / 10) + "; update the driver" +
      (driver_major == 12 ? ", or install the cuda12 extra and uninstall nvidia-cuda-nvrtc, "
                            "because the newest NVRTC that is installed is used"
                          : ""));
}

Binary Nvrtc::compile(const std::string& source, const Headers& headers,
                      const std::vector<std::string>& flags) const {
  std::vector<const char*> names, contents, options;
  for (const auto& [name, text] : headers) names.push_back(name.c_str()), contents.push_back(text.c_str());
  for (const std::string& flag : flags) options.push_back(flag.c_str());

  void* program;
  call("nvrtcCreateProgram", &program, source.c_str(), "kernel.cu", int(names.size()), contents.data(),
       names.data());
  const std::unique_ptr<void*, int (*)(void**)> owner(&program,
                                                      library_.function<int(void**)>("nvrtcDestroyProgram"));
  const auto fetch = [&](const char* size_function, const char* data_function) {
    size_t size;
    call(size_function, program, &size);
    std::string data(size, '\0');
    call(data_function, program, data.data());
    return data;
  };

  const int status = library_.function<int(void*, int, const char**)>("nvrtcCompileProgram")(
      program, options.size(), options.data());
  const std::string log = fetch("nvrtcGetProgramLogSize", "nvrtcGetProgramLog").c_str();
  if (status != 0) throw std::runtime_error(identity_ + " could not compile\n" + source + log);
  return {fetch("nvrtcGetCUBINSize", "nvrtcGetCUBIN"), log};
}

}  // namespace fmha::runtime
