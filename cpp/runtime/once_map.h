// A map whose values are made once each, however many threads ask.
#pragma once

#include <map>
#include <mutex>
#include <optional>

namespace fmha::runtime {

template <class Key, class Value>
class OnceMap {
 public:
  // Only threads that want the same key wait for `make`. If it throws, the next caller tries again.
  template <class Make>
  const Value& get(const Key& key, Make make) {
    Entry& entry = find(key);
    const std::lock_guard lock(entry.mutex);
    if (!entry.value) entry.value.emplace(make());
    return *entry.value;
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::optional<Value> value;
  };

  Entry& find(const Key& key) {
    const std::lock_guard lock(mutex_);
    return entries_[key];
  }

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
};

}  // namespace fmha::runtime
