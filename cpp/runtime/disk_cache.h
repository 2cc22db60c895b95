// Compiled kernels on disk, shared by any number of threads and processes.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace fmha::runtime {

// Empty if the file cannot be read.
std::string read_file(const std::filesystem::path& path);

// An entry is a checksum and then the data. It is written under a private name and published by a rename, so
// readers need no lock.
class DiskCache {
 public:
  explicit DiskCache(std::filesystem::path directory) : directory_(std::move(directory)) {}

  // A damaged entry counts as missing.
  std::optional<std::string> get(const std::string& key) const;

  // Does nothing if the directory cannot be written: the cache only saves time.
  void put(const std::string& key, const std::string& data) const;

 private:
  std::filesystem::path path_of(const std::string& key) const { return directory_ / (key + ".kernel"); }

  std::filesystem::path directory_;
};

}  // namespace fmha::runtime
