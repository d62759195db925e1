// Convolutions in float and double. Each has three spatial axes, the leading ones perhaps of
// size 1.
//
// Element o of the output meets tap k of the filter at element o * stride - padding + k * dilation
// of the input, which counts as zero if there is no such element. So any sizes are safe together.
#pragma once

#include <array>
#include <vector>

#include "cpu/simd/matrix.h"

namespace tp::cpu::TP_ISA {

using Extent = std::array<i64, 3>;

constexpr i64 volume_of(const Extent& size) { return size[0] * size[1] * size[2]; }
constexpr i64 dot(const Extent& a, const Extent& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
}

// A batch with no gaps, whose channels are either planes or adjacent.
template <class T>
struct Images {
  T* data;
  i64 count, channels;
  Extent size;
  i64 image_stride, channel_stride;
  Extent strides;

  static Images dense(T* data, i64 count, i64 channels, Extent size, bool channels_last) {
    const i64 step = channels_last ? channels : 1, volume = volume_of(size);
    const Extent strides{step * size[2] * size[1], step * size[2], step};
    return {data, count, channels, size, channels * volume, channels_last ? 1 : volume, strides};
  }
  bool channels_last() const { return strides[2] > 1; }
  T* at(i64 image, i64 channel, const Extent& place = {}) const {
    return data + image * image_stride + channel * channel_stride + dot(place, strides);
  }
};

template <class T>
struct Filter {
  T* data;
  i64 groups, outputs, inputs, taps;  // the channels are those of one group
  i64 group_stride, output_stride, input_stride, tap_stride;

  T* at(i64 group, i64 output, i64 input = 0) const {
    return data + group * group_stride + output * output_stride + input * input_stride;
  }
  i64 numel() const { return groups * outputs * inputs * taps; }
};

// The filter's inputs are the source's channels, and its outputs the result's. For the gradient of
// the filter, `result` holds the result's gradient and the filter is what is written.
template <class T>
struct Convolution {
  Images<T> source, result;
  Filter<T> filter;
  const T* bias;
  Extent kernel, stride, padding, dilation;
  bool transposed;  // the source plays the part of the output, and the result of the input
};

// A lattice of result pixels that all use the same taps. A convolution has one, and a transposed
// one has one for each remainder of a pixel's place by the stride, so it multiplies no gaps.
struct Phase {
  struct Tap {
    i64 index;
    Extent offset;
  };
  // Pixel j lies at `first + j * spacing` and reads the source at `origin + j * step + offset`.
  Extent count, first, spacing, origin, step;
  Extent reach;  // one past the largest offset; the smallest is zero
  std::vector<Tap> taps;

  Extent window(const Extent& pixels) const {
    Extent size;
    for (int axis = 0; axis < 3; ++axis) size[axis] = (pixels[axis] - 1) * step[axis] + reach[axis];
    return size;
  }
};

template <class T>
std::vector<Phase> phases_of(const Convolution<T>& conv);

// How many threads so many multiply-adds repay.
i64 threads_for(double work);

// The bounds of one of `parts` nearly equal parts of [0, count), cut at multiples of `step`.
inline std::array<i64, 2> share_of(i64 count, i64 part, i64 parts, i64 step = 1) {
  const i64 steps = divide_up(count, step);
  return {steps * part / parts * step, std::min(count, steps * (part + 1) / parts * step)};
}

// Gathers `count` items, `step` apart, of `lanes` elements each, `lane_stride` apart, into rows
// `row_stride` apart. Zeros fill each row's last vector.
template <class T>
void to_lanes(T* rows, i64 row_stride, const T* from, i64 step, i64 count, i64 lane_stride,
              i64 lanes);

// The reverse.
template <class T>
void from_lanes(const T* rows, i64 row_stride, T* to, i64 step, i64 count, i64 lane_stride,
                i64 lanes);

// A vector of channels for each pixel of a box, with zeros where it leaves the image.
template <class T>
void read_window(T* to, const Images<T>& images, i64 image, i64 channel, i64 lanes,
                 const Extent& origin, const Extent& size);

// Between part of a filter and a panel: rows of kPanelWidth outputs, by input and then by tap.
template <class T>
void pack_panel(T* panel, const Filter<T>& filter, const T* from, i64 outputs, i64 inputs);
template <class T>
void unpack_panel(const T* panel, const Filter<T>& filter, T* to, i64 outputs, i64 inputs);

// Adds to `total` the `count` arrays of its size that follow one another in `parts`.
template <class T>
void add_parts(T* total, const T* parts, i64 count, i64 size);

template <class T>
void convolve_directly(const Convolution<T>& conv);
template <class T>
void correlate_directly(const Convolution<T>& conv);

// For groups of one input and one output.
template <class T>
void convolve_depthwise(const Convolution<T>& conv);
template <class T>
void correlate_depthwise(const Convolution<T>& conv);

// False if the tensors are not planes with long enough rows, or another method would be faster.
bool convolve_planes(const Convolution<float>& conv);

// False if Winograd's method does not apply, would be slower, or met a value that is not finite,
// which it would spread to its neighbours.
bool convolve_by_winograd(const Convolution<float>& conv);
bool correlate_by_winograd(const Convolution<float>& conv);

}  // namespace tp::cpu::TP_ISA
