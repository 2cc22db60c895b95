// Makes one call on the stand-in. tests/support/standin.py writes the command to standard input: its name,
// its operands and its results, each in a file, and then its attributes. The files are rewritten.
#include <fstream>
#include <iomanip>
#include <iostream>
#include <map>
#include <sstream>

#include "attention/host/call.h"
#include "attention/host/key_center_call.h"
#include "gemm/host/dense_call.h"
#include "gemm/host/quantized_call.h"
#include "host/launch.h"

using namespace fmha;

namespace {

template <class T>
T next(std::istream& in = std::cin) {
  T field;
  in >> field;
  return field;
}

std::string next_text() {
  std::string text;
  std::cin >> std::quoted(text);
  return text;
}

// Each has an allocation of just its size, so that AddressSanitizer sees an access past either end. A
// misaligned one starts `shift` bytes into it.
struct File {
  int shift;
  std::vector<char> bytes;

  File(const std::string& path, int shift) : shift(shift), bytes(shift + std::filesystem::file_size(path)) {
    std::ifstream(path, std::ios::binary).read(data(), bytes.size() - shift);
  }
  char* data() { return bytes.data() + shift; }
  void save(const std::string& path) {
    std::ofstream(path, std::ios::binary).write(data(), bytes.size() - shift);
  }
};

// Arrays that name one file share its memory.
std::vector<Array> next_arrays(std::map<std::string, File>& files) {
  std::vector<Array> arrays(next<int>());
  for (Array& array : arrays) {
    const std::string path = next_text();
    array.data = files.try_emplace(path, path, next<int>()).first->second.data();
    array.value_bytes = next<int>();
    if (const int dtype = next<int>(); dtype >= 0) array.known_type = DType(dtype);
    array.dims.resize(next<int>());
    for (i64& size : array.dims) size = next<i64>();
  }
  return arrays;
}

struct Attributes {
  std::map<std::string, std::string> texts;

  Attributes() {
    for (int count = next<int>(); count > 0; --count) {
      const std::string name = next_text();
      texts[name] = next_text();
    }
  }

  template <class T>
  T get(const std::string& name) const {
    std::istringstream text(texts.at(name));
    if constexpr (std::is_same_v<T, std::string_view>) {
      return texts.at(name);
    } else {
      return next<T>(text);
    }
  }

  template <class T>
  void read(const std::string& name, T& field) const {
    field = get<T>(name);
  }
  template <class T>
  void read(const std::string& name, std::optional<T>& field) const {
    if (texts.contains(name)) field = get<T>(name);
  }

  template <class Options>
  operator Options() const {
    Options options;
    options.read([&](const char* name, auto& field) { read(name, field); });
    return options;
  }
};

}  // namespace

int main() {
  std::cin.exceptions(std::ios::failbit);
  const std::string command = next_text();
  std::map<std::string, File> files;
  Call call{next_arrays(files), next_arrays(files), nullptr, false};
  const Attributes attributes;
  if (command == "kernel") {  // Its parameters are two pointers.
    const KernelPlan kernel{
        attributes.texts.at("name"),   attributes.texts.at("source"),  "",
        attributes.get<int>("blocks"), attributes.get<int>("threads"), attributes.get<int>("shared_bytes")};
    void* const params[] = {call.operands[0].data, call.results[0].data};
    launch(kernel, nullptr, params);
  } else {
    call.merge_splits(attributes.texts.at("split_axes"));
    if (command == "jax_fmha_attention_forward") attention_forward(call, attributes);
    if (command == "jax_fmha_attention_backward") attention_backward(call, attributes);
    if (command == "jax_fmha_attention_shift_gradient") attention_shift_gradient(call, attributes);
    if (command == "jax_fmha_attention_key_center") attention_key_center(call, attributes);
    if (command == "jax_fmha_quantized_product") quantized_product(call, attributes);
    if (command == "jax_fmha_dense_product") dense_product(call, attributes);
  }
  for (auto& [path, file] : files) file.save(path);
}
