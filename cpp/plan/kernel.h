// A specialised kernel and the shape of its launch.
#pragma once

#include <string>
#include <string_view>

#include "core/device.h"

namespace fmha {

struct KernelPlan {
  std::string name;    // Of the entry point.
  std::string source;  // A few lines that instantiate a kernel class.
  std::string architecture;
  int blocks, threads, shared_bytes;
};

// Writes a config struct as a C++ expression with designated initialisers.
class ConfigText {
 public:
  explicit ConfigText(std::string_view type) : text_(std::string(type) + "{") {}

  ConfigText& set(std::string_view field, int value) { return add(field, std::to_string(value)); }
  ConfigText& set(std::string_view field, bool value) { return add(field, value ? "true" : "false"); }
  ConfigText& set(std::string_view field, DType value);
  ConfigText& set(std::string_view field, const ConfigText& value) { return add(field, value.str()); }

  std::string str() const { return text_ + "}"; }

 private:
  ConfigText& add(std::string_view field, const std::string& value);

  std::string text_;
};

// A kernel class has `Params` and a static `run(params)`, and takes its config as its template argument.
struct KernelClass {
  std::string_view entry, header, name;
};

// Throws std::invalid_argument if the launch does not fit the device.
KernelPlan instantiate(const KernelClass& kernel, const ConfigText& config, const Device& device, i64 blocks,
                       int threads, int shared_bytes);

}  // namespace fmha
