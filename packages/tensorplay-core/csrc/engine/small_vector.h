#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>

namespace tp {

// A vector whose first kInline elements need no allocation.
template <class T, int kInline>
class SmallVector {
 public:
  SmallVector() {}
  explicit SmallVector(size_t count, const T& value = T()) { resize(count, value); }
  SmallVector(std::span<const T> items) { append(items); }
  SmallVector(std::initializer_list<T> items) { append({items.begin(), items.size()}); }
  SmallVector(const SmallVector& other) { append(other); }
  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) clear(), append(other);
    return *this;
  }
  ~SmallVector() {
    clear();
    if (capacity_ > kInline) ::operator delete(data_);
  }

  size_t size() const { return size_; }
  bool empty() const { return !size_; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](size_t index) { return data_[index]; }
  const T& operator[](size_t index) const { return data_[index]; }
  T& back() { return data_[size_ - 1]; }
  bool operator==(const SmallVector& other) const {
    if (size_ != other.size_) return false;
    for (size_t i = 0; i < size_; ++i) {
      if (data_[i] != other.data_[i]) return false;
    }
    return true;
  }

  void reserve(size_t count) {
    if (count > capacity_) grow(count);
  }
  T& push_back(T value) {
    reserve(size_ + 1);
    return *new (data_ + size_++) T(std::move(value));
  }
  void append(std::span<const T> items) {
    reserve(size_ + items.size());
    for (const T& item : items) new (data_ + size_++) T(item);
  }
  void insert(size_t index, T value) {
    push_back(std::move(value));
    std::rotate(begin() + index, end() - 1, end());
  }
  void erase(size_t index) {
    std::move(begin() + index + 1, end(), begin() + index);
    pop_back();
  }
  void pop_back() { std::destroy_at(data_ + --size_); }
  void clear() {
    while (size_) pop_back();
  }
  void resize(size_t count, const T& value = T()) {
    reserve(count);
    while (size_ > count) pop_back();
    while (size_ < count) new (data_ + size_++) T(value);
  }

 private:
  [[gnu::noinline]] void grow(size_t least) {
    const size_t capacity = std::max<size_t>(least, 2 * capacity_);
    T* fresh = static_cast<T*>(::operator new(capacity * sizeof(T)));
    std::uninitialized_move(begin(), end(), fresh);
    std::destroy(begin(), end());
    if (capacity_ > kInline) ::operator delete(data_);
    data_ = fresh, capacity_ = capacity;
  }

  T* data_ = reinterpret_cast<T*>(inline_);
  uint32_t size_ = 0, capacity_ = kInline;
  alignas(T) char inline_[kInline * sizeof(T)];
};

}  // namespace tp
