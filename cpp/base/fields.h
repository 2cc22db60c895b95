// Lets the host go through a struct's fields by name: to print a config, or to read a call's attributes.
#pragma once

#ifdef __CUDACC__
#define FMHA_FIELDS(...) static_assert(true)
#else
#include <compare>

// Follows a struct's fields, and lists them in order. The structured binding fails if one is left out.
#define FMHA_FIELDS(Type, ...)                                            \
  void fields(auto visit) {                                               \
    [](Type& all) { [[maybe_unused]] auto& [__VA_ARGS__] = all; }(*this); \
    visit(#__VA_ARGS__, __VA_ARGS__);                                     \
  }                                                                       \
  auto operator<=>(const Type&) const = default;                          \
  static constexpr const char* kTypeName = #Type
#endif
