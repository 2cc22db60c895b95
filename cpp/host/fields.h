// Goes through the fields that FMHA_FIELDS lists.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <type_traits>

#include "base/warp_tiling.h"

namespace fmha {

// Calls `visit(name, field)` for each, in order.
template <class Struct, class Visit>
void for_each_field(Struct& object, Visit visit) {
  object.fields([&](std::string_view names, auto&... fields) {
    const auto next_name = [&] {
      const std::string_view name = names.substr(0, names.find(", "));
      names.remove_prefix(std::min(name.size() + 2, names.size()));
      return name;
    };
    (visit(next_name(), fields), ...);
  });
}

// A value as C++ source.
inline std::string source_of(bool value) { return value ? "true" : "false"; }
inline std::string source_of(int value) { return std::to_string(value); }

inline std::string source_of(DType value) {
  constexpr const char* kNames[] = {"kFloat16", "kBFloat16", "kFloat32",    "kFloat64",
                                    "kInt8",    "kInt32",    "kFloat8E4M3", "kFloat8E5M2"};
  return std::string("DType::") + kNames[int(value)];
}

inline std::string source_of(Atom value) {
  constexpr const char* kNames[] = {"kAmpere", "kTuring", "kVolta", "kTf32", "kFma", "kDp4a"};
  return std::string("Atom::") + kNames[int(value)];
}

// An operation's own enum names its values.
template <class Enum>
  requires std::is_enum_v<Enum>
std::string source_of(const Enum& value) {
  return name_of(value);
}

template <class Config>
std::string source_of(const Config& config);

// Empty items at the end are left out.
template <class Item, size_t kCount>
std::string source_of(const Item (&items)[kCount]) {
  size_t count = kCount;
  while (count > 0 && items[count - 1] == Item{}) --count;
  std::string text;
  for (size_t i = 0; i < count; ++i) text.append(i ? ", " : "").append(source_of(items[i]));
  return "{" + text + "}";
}

// Flags that are off and structs that are empty are left out, so that a plain kernel's source stays short.
template <class Config>
std::string source_of(const Config& given) {
  Config config = given;
  std::string text;
  for_each_field(config, [&]<class Field>(std::string_view name, const Field& field) {
    if constexpr (std::is_same_v<Field, bool> || std::is_class_v<Field>) {
      if (field == Field{}) return;
    }
    text.append(text.empty() ? "." : ", .").append(name).append(" = ").append(source_of(field));
  });
  return Config::kTypeName + ("{" + text + "}");
}

}  // namespace fmha
