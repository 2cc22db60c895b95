#include "host/call.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace fmha {
namespace {

// Undoes the sharded form of jax_fmha/_core/custom_call.py, which explains `split_axes`.
void merge_split_axes(Call& call) {
  std::string_view split_axes;
  call.read("split_axes", &split_axes);
  const size_t splits = std::min(split_axes.find(' '), split_axes.size());
  for (size_t i = 0; splits > 0 && i * (splits + 1) < split_axes.size(); ++i) {
    const bool is_result = i < call.results.size();
    Array& array = is_result ? call.results[i] : call.operands.at(i - call.results.size());
    const i64 all_bytes = array.bytes();
    for (size_t split = 0; split < splits; ++split) {
      const char axis = split_axes.at(i * (splits + 1) + split);
      if (axis != '-') array.dims.at(splits + axis - 'a') *= array.dims.at(split);
    }
    array.dims.erase(array.dims.begin(), array.dims.begin() + splits);
    if (is_result && !call.only_loads && all_bytes > array.bytes()) {
      runtime::clear_bytes(static_cast<char*>(array.data) + array.bytes(), all_bytes - array.bytes(),
                           call.stream);
    }
  }
}

i64 announced_count(const Call& call, std::string_view attribute) {
  bool flag = false;
  int64_t count = 0;
  call.read(attribute, attribute.starts_with("has_") ? AttributeField(&flag) : &count);
  return flag + count;
}

std::vector<Array> by_row(const Operation& operation, Call& call) {
  std::vector<Array> rows(operation.operands.size());
  size_t next = 0;
  std::string_view announcer;
  i64 announced = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Operand& row = operation.operands[i];
    if (row.backward_only && !operation.is_backward) continue;
    if (row.announced_by && announcer != row.announced_by)
      announced = announced_count(call, announcer = row.announced_by);
    if (row.announced_by && announced-- <= 0) continue;
    if (next < call.operands.size()) rows[i] = std::move(call.operands[next++]);
    if ((row.required || row.announced_by) && !rows[i].present()) {
      throw std::invalid_argument(std::string("the CUDA kernels take no empty array, but got one for ") +
                                  row.name);
    }
  }
  return rows;
}

void require_separate_results(const Call& call) {
  for (const Array& result : call.results) {
    const auto overlaps = [&](const Array& other) {
      return other.present() && &other != &result && result.overlaps(other);
    };
    if (std::ranges::any_of(call.operands, overlaps) || std::ranges::any_of(call.results, overlaps))
      refuse_folded_result("on top of another of the call's arrays");
  }
}

bool has_dtype(const Array& array, std::string_view dtype, const Array& first) {
  if (dtype == "first") return array.known_type == first.known_type;
  return dtype == "any" || array.value_bytes == (dtype.ends_with("32") ? 4 : 1);
}

}  // namespace

void Call::read(std::string_view name, AttributeField field) const {
  if (!read_attribute(name, field))
    throw std::invalid_argument("the call has a malformed " + std::string(name));
}

bool Call::is_symbolic() const {
  return std::ranges::any_of(operands, [](const Array& array) { return !array.symbolic_dims.empty(); });
}

Misaligned Call::misaligned(std::initializer_list<const Array*> matrices,
                            std::initializer_list<const Array*> rows) const {
  const auto in_rows = [](const Array* array) { return !array->rows_are_aligned(); };
  const auto in_values = [](const Array& array) {
    return array.present() && uintptr_t(array.data) % array.value_bytes != 0;
  };
  if (std::ranges::any_of(matrices, in_rows)) return Misaligned::kMatrices;
  return std::ranges::any_of(rows, in_rows) || std::ranges::any_of(operands, in_values) ? Misaligned::kOthers
                                                                                        : Misaligned::kNone;
}

void Call::check_operands(std::span<const Operand> table, std::span<const i64> batch,
                          std::initializer_list<std::pair<char, i64>> given_sizes) const {
  if (is_symbolic()) return;
  std::array<i64, 26> sizes{};
  for (const auto& [letter, size] : given_sizes) sizes[letter - 'A'] = size;
  for (size_t i = 0; i < table.size(); ++i) {
    const Array& array = operands[i];
    if (!array.present()) continue;
    const Operand& row = table[i];
    const std::string_view axes = row.axes;
    bool fits = has_dtype(array, row.dtype, operands[0]) &&
                (row.broadcasts || std::ranges::equal(array.batch(axes.size()), batch));
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      const char letter = axes[axis];
      const i64 size = array.last(axes.size() - axis);
      if (letter == '?' || (std::islower(letter) && size == 1 && row.broadcasts)) continue;
      if (std::isdigit(letter)) {
        fits &= size == letter - '0';
      } else {
        i64& wanted = sizes[std::toupper(letter) - 'A'];
        if (wanted == 0) wanted = size;
        fits &= size == wanted;
      }
    }
    if (!fits) {
      throw std::invalid_argument(std::string("the shape or the dtype of the operand ") + row.name +
                                  " does not agree with the others");
    }
  }
}

void Operation::run(Call call) const {
  merge_split_axes(call);
  call.operands = by_row(*this, call);
  if (!call.only_loads) require_separate_results(call);
  handle(call);
}

}  // namespace fmha
