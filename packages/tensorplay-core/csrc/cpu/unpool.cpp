// Unpooling, which is also the derivative of max pooling.
#include "cpu/planes.h"
#include "cpu/pool.h"
#include "cpu/registry.h"

namespace tp::cpu {
namespace {

// The plane is cleared just ahead of the indices, while that part of it is in the cache.
template <class T, class Index, bool kAccumulate, bool kOneChannel>
void unpool_plane(T* to, const T* from, const Index* indices, i64 count, i64 pixels,
                  i64 any_channels) {
  const i64 channels = kOneChannel ? 1 : any_channels;
  i64 cleared = 0;
  const auto clear_to = [&](i64 end) {
    std::memset(to + cleared * channels, 0, (end - cleared) * channels * sizeof(T));
    cleared = end;
  };
  for (i64 at = 0; at < count * channels; at += channels) {
    for (i64 channel = 0; channel < channels; ++channel) {
      const i64 pixel = indices[at + channel];
      if (uint64_t(pixel) >= uint64_t(cleared)) [[unlikely]] {
        if (kAccumulate && pixel == -1) continue;
        if (pixel < 0 || pixel >= pixels) {
          fail(ErrorKind::Runtime, "found an invalid max index: ", i64(pixel),
               " is outside a plane of ", i64(pixels), " elements");
        }
        clear_to(std::min(pixels, pixel + 1 + 4096 / channels));
      }
      T& place = to[pixel * channels + channel];
      place = kAccumulate ? place + from[at + channel] : from[at + channel];
    }
  }
  clear_to(pixels);
}

template <class T, class Index>
void unpool(const Call& call, const Stack& stack, bool accumulate) {
  const Planes<T> input(call[0].tensor(), stack.channels_last);
  const Planes<Index> indices(call[1].tensor(), stack.channels_last);
  const Planes<T> out(call.out(), stack.channels_last, Dense<T>::Use::Write);
  const i64 from_size = stack.input_pixels * stack.channels,
            to_size = stack.output_pixels * stack.channels;
  const auto fill = !accumulate           ? unpool_plane<T, Index, false, false>
                    : stack.channels == 1 ? unpool_plane<T, Index, true, true>
                                          : unpool_plane<T, Index, true, false>;
  parallel_for(stack.planes, 32768 / to_size + 1, [&](i64 begin, i64 end) {
    for (i64 plane = begin; plane < end; ++plane) {
      fill(out.data() + plane * to_size, input.data() + plane * from_size,
           indices.data() + plane * from_size, stack.input_pixels, stack.output_pixels,
           stack.channels);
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
