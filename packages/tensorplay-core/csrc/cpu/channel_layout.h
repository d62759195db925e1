// Tensors of shape (batch, channels, ...) in the two layouts that kernels are written for.
#pragma once

#include "cpu/allocator.h"
#include "kernel/call.h"

namespace tp::cpu {

// Whether a tensor of two or more dims is better read with its channels adjacent.
inline bool prefers_channels_last(const View& view) {
  return !view.contiguous && view.strides[1] == 1 && view.shape[1] > 1;
}

// Like `Dense`, with the channels as planes or adjacent: the view's own memory, or else a copy.
class ChannelLayout {
 public:
  enum class Use { Read, Write };

  ChannelLayout(const View& view, DType dtype, bool channels_last, Use use = Use::Read);
  ~ChannelLayout();

  template <class T>
  T* as() const {
    return dense_.as<T>();
  }
  void write_back() const;

 private:
  View original_, dense_;
  Buffer<char> buffer_;
  i64 strides_[kMaxDims];
};

}  // namespace tp::cpu
