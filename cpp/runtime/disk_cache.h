// Compiled kernels on disk, shared by any number of one user's threads and processes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace fmha::runtime {

// An entry is a checksum and then the data. It is written to a temporary file and renamed atomically, so
// nobody needs a lock. Entries are code that will run, so only those that no other user could have written
// are read. Only this user's entries and temporary files are ever replaced or deleted.
class DiskCache {
 public:
  struct Lookup {
    std::optional<std::string> data;
    const char* why_not = "";
  };

  struct Contents {
    int64_t entries = 0, bytes = 0;
    int64_t untrusted = 0;  // Not counted in `entries`.
  };

  DiskCache(std::filesystem::path directory, int64_t most_bytes)
      : directory_(std::move(directory)), most_bytes_(most_bytes) {}

  // A key is a Digest's `hex()`. A hit counts as a use for LRU eviction.
  Lookup get(const std::string& key) const;

  // Also deletes stale temporary files, and evicts the least recently used entries above the size limit. Does
  // nothing if the directory cannot be written: the cache only saves time.
  void put(const std::string& key, const std::string& data) const;

  // Throws std::system_error with the cause if `put` could not write.
  void check_writable() const;

  // Throws std::runtime_error if this user cannot read the directory, or if it is a file.
  Contents contents() const;

  // Throws std::system_error if a file cannot be deleted.
  void clear() const;

  const std::filesystem::path& directory() const { return directory_; }

 private:
  std::filesystem::path path_of(const std::string& key) const;
  std::filesystem::path write_temp(const std::string& key, const std::string& bytes) const;
  void trim() const;

  std::filesystem::path directory_;
  int64_t most_bytes_;
};

}  // namespace fmha::runtime
