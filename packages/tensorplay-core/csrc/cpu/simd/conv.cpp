// The three convolution kernels: they describe their tensors, and choose a method.
#include "cpu/simd/conv.h"

#include <optional>

#include "cpu/channel_layout.h"
#include "cpu/pool.h"
#include "cpu/simd/gemm.h"

namespace tp::cpu::TP_ISA {
namespace {

using Use = ChannelLayout::Use;

enum class Wanted { Output, Input, Weight };

Extent extent_of(Ints values, i64 filler) {
  Extent extent{filler, filler, filler};
  std::copy(values.begin(), values.end(), extent.end() - values.size());
  return extent;
}

// A convolution's three tensors, whichever is being computed, and its settings.
struct Operands {
  const View &input, &weight, &output;
  const Value* bias;
  Ints stride, padding, dilation;
  i64 groups;

  Operands(const View& input, const View& weight, const View& output, const Value* bias,
           const Value* settings)
      : input(input),
        weight(weight),
        output(output),
        bias(bias && !bias->is_none() ? bias : nullptr),
        stride(settings[0].ints()),
        padding(settings[1].ints()),
        dilation(settings[2].ints()),
        groups(settings[3].integer()) {
    const size_t dims = input.ndim - 2;
    bool valid = dims >= 1 && dims <= 3 && weight.ndim == input.ndim && output.ndim == input.ndim &&
                 stride.size() == dims && padding.size() == dims && dilation.size() == dims &&
                 groups > 0 && input.shape[0] == output.shape[0] && input.shape[1] % groups == 0 &&
                 input.shape[1] / groups == weight.shape[1] && output.shape[1] == weight.shape[0] &&
                 weight.shape[0] % groups == 0;
    double padded = valid ? double(input.shape[0]) * std::max(input.shape[1], output.shape[1]) : 0;
    for (size_t i = 0; valid && i < dims; ++i) {
      valid = stride[i] > 0 && dilation[i] > 0 && padding[i] >= 0;
      padded *= double(input.shape[i + 2]) + padding[i] + (output.shape[i + 2] - 1.0) * stride[i] +
                (weight.shape[i + 2] - 1.0) * dilation[i];
    }
    if (!valid) {
      fail(ErrorKind::Runtime, "input ", input.sizes(), ", weight ", weight.sizes(), " and output ",
           output.sizes(), " do not form a convolution with these settings");
    }
    if (padded > 0x1p52) {
      fail(ErrorKind::Runtime, "stride ", stride, ", padding ", padding, " and dilation ", dilation,
           " span too many elements");
    }
  }
};

template <class T>
Images<T> images_of(const View& view, const ChannelLayout& memory) {
  return Images<T>::dense(memory.as<T>(), view.shape[0], view.shape[1],
                          extent_of(view.sizes().subspan(2), 1), prefers_channels_last(view));
}

template <class T>
void fill_with_bias(const Images<T>& images, const T* bias) {
  const i64 volume = volume_of(images.size);
  parallel_for(images.count * images.channels, divide_up(16384, volume), [&](i64 begin, i64 end) {
    for (i64 plane = begin; plane < end; ++plane) {
      const i64 channel = plane % images.channels;
      T *to = images.at(plane / images.channels, channel), value = bias ? bias[channel] : 0;
      for (i64 i = 0; i < volume; ++i) to[i * images.strides[2]] = value;
    }
  });
}

// A filter of one tap that visits every pixel is a plain matrix product.
template <class T>
bool convolve_pointwise(const Convolution<T>& conv) {
  const auto& [source, result, filter] = std::tie(conv.source, conv.result, conv.filter);
  if (filter.taps > 1 || filter.groups > 1 || conv.stride != Extent{1, 1, 1} ||
      conv.padding != Extent{} || source.size != result.size) {
    return false;
  }
  const i64 pixels = volume_of(source.size);
  const Matrix weights{filter.data, filter.output_stride, filter.input_stride, dtype_of<T>};
  if (source.channel_stride == 1 && result.channel_stride == 1) {
    gemm<T>({source.count * pixels, filter.outputs, filter.inputs,
             row_major(source.data, filter.inputs), weights.transposed(), result.data,
             filter.outputs, conv.bias});
    return true;
  }
  // Small planes would leave lanes empty in every image.
  if (result.channels_last() || (source.count > 1 && pixels < 12 * kLanes<T>)) return false;
  if (conv.bias) fill_with_bias(result, conv.bias);
  const Matrix planes{source.data, source.channel_stride, source.strides[2], dtype_of<T>};
  const Batch::Dimension images{source.count, 0, source.image_stride};
  gemm<T>({filter.outputs, pixels, filter.inputs, weights, planes, result.data, pixels, nullptr,
           conv.bias != nullptr},
          {{&images, 1}});
  return true;
}

template <class T>
void compute(const Convolution<T>& conv, Wanted wanted) {
  const bool depthwise = conv.filter.inputs == 1 && conv.filter.outputs == 1;
  const bool has_terms = conv.source.count && conv.source.image_stride && conv.filter.taps;
  if (wanted == Wanted::Weight) {
    if (!has_terms || !conv.result.image_stride) {
      return void(std::fill_n(conv.filter.data, conv.filter.numel(), 0));
    }
    if constexpr (std::is_same_v<T, float>) {
      if (correlate_by_winograd(conv)) return;
    }
    return depthwise ? correlate_depthwise(conv) : correlate_directly(conv);
  }
  if (!has_terms) return fill_with_bias(conv.result, conv.bias);
  if (convolve_pointwise(conv)) return;
  if constexpr (std::is_same_v<T, float>) {
    if (convolve_by_winograd(conv) || convolve_planes(conv)) return;
  }
  depthwise ? convolve_depthwise(conv) : convolve_directly(conv);
}

template <class T>
void run_as(const Operands& given, Wanted wanted) {
  const auto arrange = [&](const View& view, Wanted role) {
    return ChannelLayout(view, dtype_of<T>, prefers_channels_last(view),
                         role == wanted ? Use::Write : Use::Read);
  };
  const ChannelLayout input = arrange(given.input, Wanted::Input),
                      weight = arrange(given.weight, Wanted::Weight),
                      output = arrange(given.output, Wanted::Output);
  const Images<T> weights = images_of<T>(given.weight, weight);
  const i64 outputs = weights.count / given.groups;
  Convolution<T> conv{images_of<T>(given.input, input),
                      images_of<T>(given.output, output),
                      {weights.data, given.groups, outputs, weights.channels,
                       volume_of(weights.size), outputs * weights.image_stride,
                       weights.image_stride, weights.channel_stride, weights.strides[2]},
                      nullptr,
                      weights.size,
                      extent_of(given.stride, 1),
                      extent_of(given.padding, 0),
                      extent_of(given.dilation, 1),
                      wanted == Wanted::Input};
  if (conv.transposed) {
    std::swap(conv.source, conv.result);
    std::swap(conv.filter.inputs, conv.filter.outputs);
    std::swap(conv.filter.input_stride, conv.filter.output_stride);
  }
  std::optional<ChannelLayout> bias;
  if (given.bias) {
    if (given.bias->tensor().numel != conv.result.channels) {
      fail(ErrorKind::Runtime, "expected a bias of ", conv.result.channels,
           " elements, but got shape ", given.bias->tensor().sizes());
    }
    conv.bias = bias.emplace(given.bias->tensor(), dtype_of<T>, false).template as<T>();
  }
  compute(conv, wanted);
  (wanted == Wanted::Output ? output : wanted == Wanted::Input ? input : weight).write_back();
}

// Integers are left to the decomposition.
bool run(const Operands& given, Wanted wanted) {
  const DType dtype = given.input.dtype;
  if (!is_floating(dtype)) return false;
  dtype == DType::Float64 ? run_as<double>(given, wanted) : run_as<float>(given, wanted);
  return true;
}

}  // namespace

i64 threads_for(double work) {
  return std::clamp<double>(work / (16384 * kLanes<float>), 1, thread_count());
}

template <class T>
std::vector<Phase> phases_of(const Convolution<T>& conv) {
  const Extent ones{1, 1, 1};
  const Extent spacing = conv.transposed ? conv.stride : ones;
  Extent counts;
  for (int axis = 0; axis < 3; ++axis)
    counts[axis] = std::min(spacing[axis], conv.result.size[axis]);
  std::vector<Phase> phases(volume_of(counts));
  for (Phase& phase : phases) {
    const i64 index = &phase - phases.data();
    phase.first = {index / counts[2] / counts[1], index / counts[2] % counts[1], index % counts[2]};
    phase.spacing = spacing, phase.step = conv.transposed ? ones : conv.stride;
    // Along each axis, the taps of a phase are evenly spaced, and so are the places they read.
    Extent first_tap{}, taps{}, tap_step = ones, first_place{}, place_step{};
    for (int axis = 0; axis < 3; ++axis) {
      for (i64 tap = 0; tap < conv.kernel[axis]; ++tap) {
        i64 place = tap * conv.dilation[axis] - conv.padding[axis];
        if (conv.transposed) {
          if ((phase.first[axis] - place) % spacing[axis]) continue;
          place = (phase.first[axis] - place) / spacing[axis];
        }
        if (taps[axis] == 0) first_tap[axis] = tap, first_place[axis] = place;
        if (taps[axis]++ == 1) {
          tap_step[axis] = tap - first_tap[axis], place_step[axis] = place - first_place[axis];
        }
      }
      const i64 span = (taps[axis] - 1) * place_step[axis];
      phase.count[axis] = (conv.result.size[axis] - phase.first[axis] - 1) / spacing[axis] + 1;
      phase.origin[axis] = first_place[axis] + std::min<i64>(span, 0);
      phase.reach[axis] = std::abs(span) + 1;
    }
    phase.taps.resize(volume_of(taps));
    Extent at{};
    for (Phase::Tap& tap : phase.taps) {
      for (int axis = 0; axis < 3; ++axis) {
        tap.index = tap.index * conv.kernel[axis] + first_tap[axis] + at[axis] * tap_step[axis];
        tap.offset[axis] = first_place[axis] + at[axis] * place_step[axis] - phase.origin[axis];
      }
      for (int axis = 3; axis-- && ++at[axis] == taps[axis];) at[axis] = 0;
    }
  }
  return phases;
}

template std::vector<Phase> phases_of(const Convolution<float>&);
template std::vector<Phase> phases_of(const Convolution<double>&);

TP_KERNEL(_conv) {
  return run({call[0].tensor(), call[1].tensor(), call.out(), &call[2], &call[5]}, Wanted::Output);
}

TP_KERNEL(_conv_transpose) {
  return run({call.out(), call[1].tensor(), call[0].tensor(), &call[2], &call[5]}, Wanted::Input);
}

TP_KERNEL(_conv_weight_grad) {
  return run({call[0].tensor(), call.out(), call[1].tensor(), nullptr, &call[4]}, Wanted::Weight);
}

}  // namespace tp::cpu::TP_ISA
