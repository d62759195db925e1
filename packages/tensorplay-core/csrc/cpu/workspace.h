// Working memory that a thread keeps between kernels, so that it stays in that core's cache.
#pragma once

#include <cstddef>

#include "cpu/allocator.h"

namespace tp::cpu {

// Uninitialised, aligned to 64 bytes, and to be held on the stack, as lifetimes must nest. What the
// thread's own memory has no room for comes from the allocator.
class Workspace {
 public:
  explicit Workspace(size_t bytes);
  Workspace(const Workspace&) = delete;
  ~Workspace() { *used_ = used_before_; }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }

 private:
  char* data_;
  size_t* used_;
  size_t used_before_;
  Buffer<char> overflow_;
};

// The size of one core's second-level cache, or a common size where the system does not say.
size_t core_cache_bytes();

}  // namespace tp::cpu
