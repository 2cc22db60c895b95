// A handler for XLA's CPU back end that hands a call's buffers to Python, which runs the stand-in on them.
#include <string>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// Gets the call as a Python literal, and returns whether it succeeded.
bool (*bridge_callback)(const char*);

namespace {

std::string literal(const ffi::AnyBuffer& buffer) {
  std::string text = "(" + std::to_string(reinterpret_cast<uintptr_t>(buffer.untyped_data())) + ", [";
  for (const int64_t size : buffer.dimensions()) text += std::to_string(size) + ",";
  return text + "]),";
}

ffi::Error hand_over(ffi::RemainingArgs operands, ffi::RemainingRets results, int64_t number) {
  std::string text = std::to_string(number) + ", [";
  for (size_t i = 0; i < operands.size(); ++i) text += literal(*operands.get<ffi::AnyBuffer>(i));
  text += "], [";
  for (size_t i = 0; i < results.size(); ++i) text += literal(**results.get<ffi::AnyBuffer>(i));
  return bridge_callback((text + "]").c_str()) ? ffi::Error::Success()
                                               : ffi::Error::Internal("the stand-in failed");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(bridge, hand_over,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<int64_t>("number"));
