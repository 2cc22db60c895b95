#include "runtime/disk_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "runtime/digest.h"

namespace fmha::runtime {
namespace {

// With the key in it, an entry under another's name is damaged too.
std::string checksum(const std::string& key, std::string_view data) {
  return Digest().add(key).add(data).hex();
}

}  // namespace

std::string read_file(const std::filesystem::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

std::optional<std::string> DiskCache::get(const std::string& key) const {
  const std::string entry = read_file(path_of(key));
  if (entry.size() < Digest::kHexDigits) return std::nullopt;
  std::string data = entry.substr(Digest::kHexDigits);
  if (!entry.starts_with(checksum(key, data))) return std::nullopt;
  return data;
}

void DiskCache::put(const std::string& key, const std::string& data) const {
  std::error_code ignored;
  std::filesystem::create_directories(directory_.parent_path(), ignored);
  mkdir(directory_.c_str(), S_IRWXU);  // Entries are code that will run, so only their owner may write them.
  std::string draft = directory_ / "draft-XXXXXX";
  const int file = mkstemp(draft.data());
  if (file < 0) return;
  const std::string entry = checksum(key, data) + data;
  const bool written = write(file, entry.data(), entry.size()) == ssize_t(entry.size());
  if (close(file) != 0 || !written || rename(draft.c_str(), path_of(key).c_str()) != 0) unlink(draft.c_str());
}

}  // namespace fmha::runtime
