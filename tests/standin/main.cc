// Makes one call on the stand-in. tests/support/standin.py writes the command to standard input: its name,
// its operands and its results, each in a file, and then its attributes. The files are rewritten.
#include <fstream>
#include <iomanip>
#include <iostream>
#include <map>
#include <sstream>

#include "host/launch.h"
#include "host/operations.h"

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

std::map<std::string, std::string> next_attributes() {
  std::map<std::string, std::string> texts;
  for (int count = next<int>(); count > 0; --count) {
    const std::string name = next_text();
    texts[name] = next_text();
  }
  return texts;
}

void parse(const std::string& text, std::string_view* field) { *field = text; }
void parse(const std::string& text, auto* field) { std::istringstream(text) >> *field; }

}  // namespace

int main() {
  std::cin.exceptions(std::ios::failbit);
  const std::string command = next_text();
  std::map<std::string, File> files;
  Call call{next_arrays(files), next_arrays(files), {}, nullptr, false};
  const std::map<std::string, std::string> texts = next_attributes();
  call.read_attribute = [&](std::string_view name, AttributeField field) {
    const auto found = texts.find(std::string(name));
    if (found != texts.end()) std::visit([&](auto* value) { parse(found->second, value); }, field);
    return true;
  };
  if (command == "kernel") {  // Its parameters are two pointers.
    const auto number = [&](const char* name) { return std::stoi(texts.at(name)); };
    void* const params[] = {call.operands[0].data, call.results[0].data};
    launch({texts.at("name"), texts.at("source"), "", number("blocks"), number("threads"),
            number("shared_bytes")},
           nullptr, params);
  } else {
    operation_named(command).run(call);
  }
  for (auto& [path, file] : files) file.save(path);
}
