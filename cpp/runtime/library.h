// A shared library opened at run time, so that the extension imports where CUDA is absent.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace fmha::runtime {

// Never closed: its functions may be in use until the process ends.
class Library {
 public:
  explicit Library(const std::string& path) : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW)) {
    if (!handle_) throw std::runtime_error(std::string("cannot load ") + dlerror());
  }

  template <class Signature>
  Signature* function(const char* name) const {
    void* address = dlsym(handle_, name);
    if (!address) throw std::runtime_error(path_ + " is too old: it has no " + name);
    return reinterpret_cast<Signature*>(address);
  }

 private:
  std::string path_;
  void* handle_;
};

}  // namespace fmha::runtime
