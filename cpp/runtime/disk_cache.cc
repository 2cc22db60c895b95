#include "runtime/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <stdexcept>
#include <system_error>
#include <vector>

#include "runtime/digest.h"

namespace fmha::runtime {
namespace {

constexpr std::string_view kEntrySuffix = ".kernel", kTempSuffix = ".draft-", kTempPattern = "XXXXXX";
// A write takes milliseconds, so an older temporary file was left by a process that was killed.
constexpr time_t kStaleTempSeconds = 600;
constexpr size_t kLargeEntryBytes = 256 << 10;

// It covers the key, so that an entry that was renamed fails the check too.
std::string checksum(const std::string& key, std::string_view data) {
  return Digest().add(key).add(data).hex();
}

bool is_ours(const struct stat& status) { return S_ISREG(status.st_mode) && status.st_uid == geteuid(); }

bool is_trusted(const struct stat& status) {
  return is_ours(status) && !(status.st_mode & (S_IWGRP | S_IWOTH));
}

struct OpenFile {
  const int descriptor;

  explicit OpenFile(int descriptor) : descriptor(descriptor) {}
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() {
    if (descriptor >= 0) close(descriptor);
  }
};

// `transfer` is `read` or `write`, either of which may stop early.
template <class Transfer, class Bytes>
bool transfer_all(Transfer transfer, int descriptor, Bytes& bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = transfer(descriptor, bytes.data() + done, bytes.size() - done);
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

struct CacheFile {
  std::filesystem::path path;
  struct stat status;
  bool is_temp;

  std::pair<time_t, long> last_use() const { return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec}; }
};

// The entries and temporary files, of any owner. Other processes may be deleting files meanwhile.
std::vector<CacheFile> cache_files(const std::filesystem::path& directory) {
  std::vector<CacheFile> files;
  std::error_code error;
  for (std::filesystem::directory_iterator next(directory, error), end; next != end; next.increment(error)) {
    const std::string name = next->path().filename();
    if (name.find_first_not_of("0123456789abcdef") != Digest::kHexDigits) continue;
    const std::string suffix = name.substr(Digest::kHexDigits);
    CacheFile file{
        next->path(),
        {},
        suffix.starts_with(kTempSuffix) && suffix.size() == kTempSuffix.size() + kTempPattern.size()};
    if ((file.is_temp || suffix == kEntrySuffix) && lstat(file.path.c_str(), &file.status) == 0)
      files.push_back(file);
  }
  return files;
}

}  // namespace

std::filesystem::path DiskCache::path_of(const std::string& key) const {
  return directory_ / (key + std::string(kEntrySuffix));
}

DiskCache::Lookup DiskCache::get(const std::string& key) const {
  // Without O_NONBLOCK, opening a FIFO would wait for a writer.
  const OpenFile file(open(path_of(key).c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  if (file.descriptor < 0 && errno != ELOOP)  // ELOOP is a symlink.
    return {{}, errno == ENOENT || errno == ENOTDIR ? "is missing" : "cannot be opened by this user"};
  struct stat status;
  if (file.descriptor < 0 || fstat(file.descriptor, &status) != 0 || !is_trusted(status))
    return {{}, "is not a plain file that this user owns and no other can write"};
  std::string entry(status.st_size, '\0');
  if (entry.size() < Digest::kHexDigits || !transfer_all(read, file.descriptor, entry))
    return {{}, "is damaged"};
  std::string data = entry.substr(Digest::kHexDigits);
  if (!entry.starts_with(checksum(key, data))) return {{}, "is damaged"};
  futimens(file.descriptor, nullptr);  // LRU order goes by mtime, since many mounts keep no atime.
  return {std::move(data)};
}

std::filesystem::path DiskCache::write_temp(const std::string& key, const std::string& bytes) const {
  const auto failure = [&](int code) {
    return std::system_error(code, std::generic_category(), "cannot write to " + directory_.string());
  };
  std::error_code ignored;  // On an error, the mkdir below fails too.
  std::filesystem::create_directories(directory_.parent_path(), ignored);
  if (mkdir(directory_.c_str(), S_IRWXU) != 0 && errno != EEXIST) throw failure(errno);
  std::string temp = directory_ / (key + std::string(kTempSuffix) + std::string(kTempPattern));
  const OpenFile file(mkostemp(temp.data(), O_CLOEXEC));
  if (file.descriptor < 0) throw failure(errno);
  if (transfer_all(write, file.descriptor, bytes)) return temp;
  const int code = errno;
  unlink(temp.c_str());
  throw failure(code);
}

void DiskCache::put(const std::string& key, const std::string& data) const {
  const std::filesystem::path entry = path_of(key);
  if (struct stat status; lstat(entry.c_str(), &status) == 0 && !is_ours(status)) return;
  try {
    const std::filesystem::path temp = write_temp(key, checksum(key, data) + data);
    if (rename(temp.c_str(), entry.c_str()) != 0) unlink(temp.c_str());
  } catch (const std::system_error&) {
    // On a full disk, trimming may still make room for the next one.
  }
  trim();
}

void DiskCache::check_writable() const {
  unlink(write_temp(Digest().hex(), std::string(kLargeEntryBytes, '\0')).c_str());
}

void DiskCache::trim() const {
  std::vector<CacheFile> files = cache_files(directory_);
  std::ranges::sort(files, std::greater(), &CacheFile::last_use);
  int64_t bytes = 0;
  for (const CacheFile& file : files) {
    if (!is_ours(file.status)) continue;
    if (!file.is_temp) bytes += file.status.st_size;
    if (file.is_temp ? time(nullptr) - file.status.st_mtime > kStaleTempSeconds : bytes > most_bytes_)
      unlink(file.path.c_str());
  }
}

DiskCache::Contents DiskCache::contents() const {
  if (struct stat status; stat(directory_.c_str(), &status) == 0 && !S_ISDIR(status.st_mode))
    throw std::runtime_error(directory_.string() + " is not a folder; move it away");
  if (access(directory_.c_str(), R_OK | X_OK) != 0 && errno == EACCES)
    throw std::runtime_error("this user cannot read " + directory_.string() + "; change its owner");
  Contents found;
  for (const CacheFile& file : cache_files(directory_)) {
    if (file.is_temp) continue;
    if (is_trusted(file.status)) {
      ++found.entries, found.bytes += file.status.st_size;
    } else {
      ++found.untrusted;
    }
  }
  return found;
}

void DiskCache::clear() const {
  for (const CacheFile& file : cache_files(directory_)) {
    if (is_ours(file.status)) std::filesystem::remove(file.path);
  }
}

}  // namespace fmha::runtime
