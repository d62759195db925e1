// Host memory, cached so that a loop does not fault the same pages in on every step.
#pragma once

#include <cstddef>
#include <utility>

#include "kernel/dtype.h"

namespace tp::cpu {

// Aligned to 64 bytes. Throws OutOfMemory. Any thread may call these.
void* allocate(size_t bytes);
void release(void* block, size_t bytes) noexcept;
void empty_cache() noexcept;

struct MemoryStats {
  size_t allocated, peak, cached;
};
MemoryStats memory_stats();

// Uninitialised working memory for a kernel.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(i64 count) {
    if (__builtin_mul_overflow(count, sizeof(T), &bytes_)) bytes_ = ~size_t(0);
    data_ = static_cast<T*>(allocate(bytes_));
  }
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Buffer() {
    if (data_) release(data_, bytes_);
  }
  T* data() const { return data_; }
  T& operator[](i64 index) const { return data_[index]; }

 private:
  T* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace tp::cpu
