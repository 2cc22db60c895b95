// Makes one call on the stand-in. tests/support/standin.py writes the command to standard input: its name,
// the files that hold its arrays, and then its own fields. The files are rewritten with the arrays' final
// contents.
#include <fstream>
#include <iomanip>
#include <iostream>

#include "ffi/attention_launch.h"
#include "ffi/launch.h"
#include "ffi/product_launch.h"
#include "plan/devices.h"

using namespace fmha;

namespace {

template <class T>
T next() {
  T field;
  std::cin >> field;
  return field;
}

std::string next_text() {
  std::string text;
  std::cin >> std::quoted(text);
  return text;
}

// Each has an allocation of just its size, so that AddressSanitizer sees an access past either end.
struct Array {
  std::string path = next_text();
  std::vector<char> bytes = std::vector<char>(std::filesystem::file_size(path));

  Array() { std::ifstream(path, std::ios::binary).read(bytes.data(), bytes.size()); }
  ~Array() { std::ofstream(path, std::ios::binary).write(bytes.data(), bytes.size()); }

  template <class T>
  operator T*() {
    return reinterpret_cast<T*>(bytes.data());
  }
};

PairShape next_pair_shape() { return {next<i64>(), next<i64>(), next<i64>(), next<i64>()}; }

ExtraShapes next_extras() {
  return {next<i64>(),  next<i64>(),  next<bool>(),      next<bool>(),      next<bool>(),       next<bool>(),
          next<bool>(), next<bool>(), next_pair_shape(), next_pair_shape(), DType(next<int>()), next<bool>()};
}

AttentionProblem next_problem() {
  return {DType(next<int>()), next<i64>(), next<i64>(),  next<i64>(),  next<i64>(),
          next<i64>(),        next<i64>(), next<i64>(),  next<bool>(), next<bool>(),
          next<bool>(),       next_text(), next_extras()};
}

ProductProblem next_product() {
  return {DType(next<int>()), next<i64>(),  next<i64>(),  next<i64>(),        next<i64>(),
          next<int>(),        next<bool>(), next<bool>(), DType(next<int>()), next<i64>(),
          next<i64>(),        next<bool>(), next_text()};
}

Matrices next_matrices(Array& array) { return {array, next<i64>(), next<i64>(), next<i64>()}; }

}  // namespace

int main() {
  std::cin.exceptions(std::ios::failbit);
  const std::string command = next_text();
  std::vector<Array> a(next<int>());
  if (command == "kernel") {  // Its parameters are two pointers.
    const KernelPlan kernel{next_text(), next_text(), "", next<int>(), next<int>(), next<int>()};
    void* const params[] = {a[0], a[1]};
    launch(kernel, nullptr, params);
    return 0;
  }
  const Device& device = described_devices().at(next_text());
  if (command == "product") {
    const ProductProblem problem = next_product();
    const ProductArrays arrays{next_matrices(a[0]),
                               next_matrices(a[1]),
                               next_matrices(a[2]),
                               next_matrices(a[3]),
                               next_matrices(a[4]),
                               next_matrices(a[5]),
                               DType(next<int>()),
                               a[6],
                               a[7]};
    launch_product(problem, plan_product(problem, device), arrays, nullptr);
    return 0;
  }
  const AttentionProblem problem = next_problem();
  const AttentionValues values{next<float>(), next<float>(), next<float>(),
                               next<i64>(),   next<i64>(),   next<i64>()};
  const ExtraArrays extras{a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]};
  if (command == "forward") {
    const ForwardArrays arrays{a[0], a[1], a[2], extras, a[11], a[12], a[13], a[14]};
    launch_forward(problem, plan_forward(problem, device), arrays, values, nullptr);
  } else {
    const BackwardArrays arrays{a[0],  a[1],  a[2],  extras, a[11], a[12], a[13],
                                a[14], a[15], a[16], a[17],  a[18], a[19], a[20]};
    launch_backward(problem, plan_backward(problem, device), arrays, values, nullptr);
  }
}
