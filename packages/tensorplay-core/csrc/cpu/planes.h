// Images as stacks of planes: one per channel, or one per sample with the channels last.
#pragma once

#include "cpu/copy.h"

namespace tp::cpu {

inline bool has_channels_last(const View& view) {
  return view.ndim > 2 && !view.contiguous && view.strides[1] == 1;
}

// An image of up to five dims, in either order.
class Ordered {
 public:
  Ordered(const View& image, bool channels_last);
  Ordered(const Ordered&) = delete;

  View view;

 private:
  i64 shape_[5], strides_[5];
};

// Its elements as a contiguous array of T, in that order.
template <class T>
struct Planes : private Ordered, Dense<T> {
  [[gnu::noinline]] Planes(const View& image, bool channels_last,
                           typename Dense<T>::Use use = Dense<T>::Use::Read)
      : Ordered(image, channels_last), Dense<T>(Ordered::view, use) {}
  [[gnu::noinline]] ~Planes() = default;
};

// How an op from `input` to `output`, which differ only in their last `dims` dims, sees them.
struct Stack {
  Stack(const View& output, const View& input, int dims);

  bool channels_last;
  i64 planes = 1, channels = 1, input_pixels = 1, output_pixels = 1;
};

}  // namespace tp::cpu
