// Moving elements between layouts and dtypes.
#pragma once

#include "cpu/allocator.h"
#include "kernel/call.h"

namespace tp::cpu {

// Any strides and dtypes; `from` broadcasts to the shape of `to`.
void copy_view(const View& to, const View& from);

// A view's elements as a contiguous array of T: its own memory if it is one, else a copy. This is
// how a kernel serves rare layouts and dtypes without being compiled for them.
template <class T>
class Dense {
 public:
  enum class Use { Read, Write };

  explicit Dense(const View& view, Use use = Use::Read) : original_(view), dense_(view) {
    if (view.contiguous && view.dtype == dtype_of<T>) return;
    buffer_ = Buffer<T>(view.numel);
    strides_ = Buffer<i64>(view.ndim);
    for (i64 dim = view.ndim, stride = 1; dim--; stride *= view.shape[dim]) strides_[dim] = stride;
    dense_ = {reinterpret_cast<char*>(buffer_.data()),
              view.shape,
              strides_.data(),
              view.numel,
              view.ndim,
              dtype_of<T>,
              true};
    if (use == Use::Read) copy_view(dense_, view);
  }

  T* data() const { return dense_.as<T>(); }
  const View& view() const { return dense_; }

  // Makes what was written to data() reach the original.
  void write_back() const {
    if (buffer_.data()) copy_view(original_, dense_);
  }

 private:
  View original_, dense_;
  Buffer<T> buffer_;
  Buffer<i64> strides_;
};

}  // namespace tp::cpu
