#include "cpu/planes.h"

#include <algorithm>

namespace tp::cpu {

Ordered::Ordered(const View& image, bool channels_last) : view(image) {
  if (!channels_last) return;
  view.shape = shape_, view.strides = strides_, view.contiguous = true;
  for (i64 dim = image.ndim, expected = 1; dim--; expected *= shape_[dim]) {
    const int from = dim == image.ndim - 1 ? 1 : dim ? dim + 1 : 0;
    shape_[dim] = image.shape[from], strides_[dim] = image.strides[from];
    view.contiguous &= shape_[dim] == 1 || strides_[dim] == expected;
  }
}

Stack::Stack(const View& output, const View& input, int dims) {
  const int leading = input.ndim - dims;
  if (dims < 1 || dims > 3 || leading < 0 || output.ndim != input.ndim ||
      !std::equal(input.shape, input.shape + leading, output.shape)) {
    fail(ErrorKind::Runtime, "cannot map ", dims, " dims of shape ", input.sizes(), " to shape ",
         output.sizes());
  }
  for (int dim = 0; dim < leading; ++dim) planes *= input.shape[dim];
  for (int dim = leading; dim < input.ndim; ++dim) {
    input_pixels *= input.shape[dim], output_pixels *= output.shape[dim];
  }
  channels_last = leading == 2 && has_channels_last(output_pixels > 1 ? output : input);
  if (channels_last) planes = input.shape[0], channels = input.shape[1];
}

}  // namespace tp::cpu
