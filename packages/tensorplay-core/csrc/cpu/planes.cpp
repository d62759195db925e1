// Also holds unpooling, which is the derivative of max pooling.
#include "cpu/planes.h"

#include "cpu/pool.h"
#include "cpu/registry.h"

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

namespace {

template <class T, class Index>
void unpool(const Call& call, const Stack& stack, bool accumulate) {
  const Planes<T> input(call[0].tensor(), stack.channels_last);
  const Planes<Index> indices(call[1].tensor(), stack.channels_last);
  const Planes<T> out(call.out(), stack.channels_last, Dense<T>::Use::Write);
  const i64 channels = stack.channels, pixels = stack.output_pixels;
  const i64 from_size = stack.input_pixels * channels, to_size = pixels * channels;
  parallel_for(stack.planes, 32768 / to_size + 1, [&](i64 begin, i64 end) {
    for (i64 plane = begin; plane < end; ++plane) {
      const T* from = input.data() + plane * from_size;
      const Index* index = indices.data() + plane * from_size;
      T* to = out.data() + plane * to_size;
      std::memset(to, 0, to_size * sizeof(T));
      const auto put = [=](i64 at, i64 channel, i64 stride) {
        const i64 pixel = index[at];
        if (uint64_t(pixel) < uint64_t(pixels)) [[likely]] {
          T& place = to[pixel * stride + channel];
          place = accumulate ? place + from[at] : from[at];
        } else if (pixel != -1 || !accumulate) {
          fail(ErrorKind::Runtime, "found an invalid max index: ", pixel, " is outside a plane of ",
               pixels, " elements");
        }
      };
      if (channels == 1) {
        for (i64 at = 0; at < from_size; ++at) put(at, 0, 1);
        continue;
      }
      for (i64 at = 0; at < from_size; at += channels) {
        for (i64 channel = 0; channel < channels; ++channel) put(at + channel, channel, channels);
      }
    }
  });
  out.write_back();
}

}  // namespace

TP_KERNEL(_unpool) {
  const View &input = call[0].tensor(), &indices = call[1].tensor();
  const Stack stack(call.out(), input, int(call[2].ints().size()));
  if (!std::ranges::equal(input.sizes(), indices.sizes())) {
    fail(ErrorKind::Runtime, "indices of shape ", indices.sizes(), " do not suit ", input.sizes());
  }
  if (!is_floating(input.dtype))
    fail(ErrorKind::Unsupported, "does not support dtype ", input.dtype);
  return with_type_among<float, double>(arithmetic_dtype(input.dtype), [&]<class T> {
    indices.dtype == DType::Int32 ? unpool<T, int32_t>(call, stack, call[3].flag())
                                  : unpool<T, i64>(call, stack, call[3].flag());
  });
}

}  // namespace tp::cpu
