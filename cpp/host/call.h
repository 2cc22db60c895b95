// A custom call, and the tables that describe it. Only handlers.cc knows of XLA, so Python can dry-run a call
// and tests can make one.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <variant>

#include "host/array.h"
#include "host/dispatch.h"
#include "runtime/driver.h"

namespace fmha {

// A row of an operation's table of operands, which is in their order on the wire. Python reads it too.
struct Operand {
  const char* name;
  // After the batch dims: a letter is one size throughout a call, a digit is itself, and "?" is any. A lower
  // case letter may also be 1.
  const char* axes;
  const char* dtype;  // "first" is that of the first operand, and "any" is for the operation to check.
  bool required = false;
  bool broadcasts = false;  // Any of its batch dims may be 1. Other operands are expanded in full.
  bool backward_only = false;
  // An absent operand is an empty placeholder, or is left out if this attribute announces it. One that begins
  // with "has_" is a flag, and any other counts the rows that name it. New operands are announced, so that
  // programs exported earlier still run.
  const char* announced_by = nullptr;
};

// An operand's row, found by its name at compile time.
template <const auto& kTable>
struct OperandName {
  int row = 0;

  consteval OperandName(const char* name) {
    while (std::string_view(kTable[row].name) != name) ++row;
  }
};

template <const auto& kTable>
struct Operands {
  std::span<const Array> rows;

  const Array& operator[](OperandName<kTable> name) const { return rows[name.row]; }
};

// What a dry run is asked, and what it finds. The call's arrays then have no data.
struct DryRun {
  std::optional<Device> device;  // With none, only the buffers are sized and the limits checked.
  int devices = 1;               // That may share the batch.
  int pieces = 1;  // The call is a piece of a larger one, of which each device has so many or more.

  Size scratch_bytes = 0;  // XLA fixes it before the device is known, so it has room for any device's plan.
  int result_splits = 1;   // How many partial sums the results should have, for the caller to add.
  Choice choice = {};
  std::vector<KernelPlan> kernels = {};
};

using AttributeField = std::variant<bool*, int64_t*, float*, std::string_view*>;

struct Call {
  std::vector<Array> operands, results;  // The last result is the scratch memory.
  // Leaves the field as it is if the call lacks that attribute. False if the type is another.
  std::function<bool(std::string_view name, AttributeField field)> read_attribute;
  runtime::Stream stream = nullptr;
  bool only_loads = true;  // Plans, compiles and loads, which may block, and adds nothing to the stream.
  DryRun* dry_run = nullptr;

  void read(std::string_view name, AttributeField field) const;
  template <class Attributes>
  Attributes attributes() const {
    Attributes all{};
    for_each_field(all, [&](std::string_view name, auto& field) { read(name, &field); });
    return all;
  }

  bool is_symbolic() const;
  // Kernels load `matrices` and `rows` by whole runs of a row, and other operands value by value.
  Misaligned misaligned(std::initializer_list<const Array*> matrices,
                        std::initializer_list<const Array*> rows = {}) const;
  // Holds the operands to their table. A letter that is not in `sizes` takes the first size that it meets.
  void check_operands(std::span<const Operand> table, std::span<const i64> batch,
                      std::initializer_list<std::pair<char, i64>> sizes) const;
};

struct Operation {
  const char* target;
  std::span<const Operand> operands;
  bool is_backward;
  std::vector<std::string> attributes;
  void (*handle)(Call&);  // Its operands are by then one for each row of the table.

  // Operands beyond those of the table are ignored. A caller can alias them to the results, to choose what
  // that memory holds beforehand.
  void run(Call call) const;
};

template <class Attributes>
std::vector<std::string> field_names() {
  std::vector<std::string> names;
  Attributes all{};
  for_each_field(all, [&](std::string_view name, auto&) { names.emplace_back(name); });
  return names;
}

}  // namespace fmha
