// Batch, group and instance normalisation, and their derivative.
//
// All are built from two passes over a slab of whole groups, small enough to stay in the cache
// where the layout allows: sums for each channel, and an affine map for each channel.
#include <optional>

#include "cpu/channel_layout.h"
#include "cpu/pool.h"
#include "cpu/simd/lines.h"
#include "cpu/simd/matrix.h"
#include "cpu/workspace.h"

namespace tp::cpu::TP_ISA {
namespace {

using Use = ChannelLayout::Use;

constexpr i64 kGrain = 16384;

// Element i of a channel in a row is at `offset + row * row_stride + channel * run + i`.
struct Slab {
  i64 offset, rows, row_stride, channels, run;
  i64 sample, first_channel;

  i64 row_grain() const { return divide_up(kGrain, channels * run); }
};

struct Shape {
  i64 samples, channels, group_size, groups, rows, run;
  bool channels_last;

  // With no `group_count`, each channel is a group and the whole batch is one sample.
  Shape(const View& input, const Value& group_count) {
    const bool whole_batch = group_count.is_none();
    if (input.ndim < 2) fail(ErrorKind::Runtime, "expected 2 or more dims, got ", input.sizes());
    channels = input.shape[1], channels_last = prefers_channels_last(input);
    groups = whole_batch ? channels : group_count.integer();
    if (groups <= 0 || channels % groups) {
      fail(ErrorKind::Runtime, "cannot divide ", channels, " channels into ", groups, " groups");
    }
    i64 area = 1;
    for (int dim = 2; dim < input.ndim; ++dim) area *= input.shape[dim];
    group_size = channels / groups, samples = whole_batch ? 1 : input.shape[0];
    run = channels_last ? 1 : area;
    rows = (whole_batch ? input.shape[0] : 1) * (channels_last ? area : 1);
  }

  double group_elements() const { return double(rows) * run * group_size; }

  // A slab that is `read_once` need not fit the cache, and is better wide enough to stream.
  template <class Body>
  void for_slabs(bool read_once, const Body& body) const {
    const i64 size = rows * run * group_size;
    i64 taken = run == 1 ? groups : std::min(groups, divide_up(kGrain / 2, size));
    if (read_once) {
      taken = std::max(taken, std::min(divide_up(4096, run * group_size), groups / thread_count()));
    }
    const i64 slabs = divide_up(groups, taken);
    parallel_for(samples * slabs, divide_up(kGrain, taken * size), [&](i64 begin, i64 end) {
      for (i64 task = begin; task < end; ++task) {
        const i64 sample = task / slabs, first = task % slabs * taken * group_size;
        body(Slab{(sample * rows * channels + first) * run, rows, channels * run,
                  std::min(taken * group_size, channels - first), run, sample, first});
      }
    });
  }
};

// For each channel, the sum of u and the sum of u (x - centre), where u is the gradient or else
// x - centre. Short stretches are summed in T and their totals in double.
template <class T, bool kHasGrad>
void add_moments(const Slab& slab, i64 begin, i64 end, const T* x, const T* grad, const T* centres,
                 double* plain, double* weighted) {
  const auto add = [&](auto place, i64 at, Vec<T> centre, T filler, Vec<T>* sums) {
    const Vec<T> centred = place.read(x + at, filler) - centre;
    const Vec<T> u = kHasGrad ? place.read(grad + at) : centred;
    sums[0] += u, sums[1] += u * centred;
  };
  if (slab.run == 1) {
    for (i64 first = begin; first < end; first += 32) {
      along_line<T>(slab.channels, [&](auto place) {
        const Vec<T> centre = place.read(centres);
        Vec<T> sums[2] = {};
        for (i64 row = first; row < std::min(end, first + 32); ++row) {
          add(place, slab.offset + row * slab.row_stride, centre, 0, sums);
        }
        for (i64 lane = 0; lane < place.count; ++lane) {
          plain[place.at + lane] += sums[0][lane], weighted[place.at + lane] += sums[1][lane];
        }
      });
    }
    return;
  }
  constexpr i64 kStep = kLanes<T>, kStretch = 256 * kStep;
  for (i64 channel = 0; channel < slab.channels; ++channel) {
    const T centre = centres[channel];
    Vec<T> sums[4][2] = {};
    i64 pending = 0;
    const auto flush = [&] {
      plain[channel] += sum_lanes((sums[0][0] + sums[1][0]) + (sums[2][0] + sums[3][0]));
      weighted[channel] += sum_lanes((sums[0][1] + sums[1][1]) + (sums[2][1] + sums[3][1]));
      for (auto& pair : sums) pair[0] = pair[1] = Vec<T>{};
      pending = 0;
    };
    for (i64 row = begin; row < end; ++row) {
      const i64 line = slab.offset + row * slab.row_stride + channel * slab.run;
      i64 at = 0;
      for (; at + 4 * kStep <= slab.run; at += 4 * kStep) {
        for (int i = 0; i < 4; ++i) {
          add(Place<T, true>{at + i * kStep, kStep}, line, splat(centre), centre, sums[i]);
        }
        if ((pending += 4 * kStep) >= kStretch) flush();
      }
      for (; at + kStep <= slab.run; at += kStep) {
        add(Place<T, true>{at, kStep}, line, splat(centre), centre, sums[0]);
      }
      if (at < slab.run)
        add(Place<T, false>{at, slab.run - at}, line, splat(centre), centre, sums[1]);
      if ((pending += 4 * kStep) >= kStretch) flush();
    }
    flush();
  }
}

// What a slab's passes need for each of its channels.
template <class T>
class Channels {
 public:
  explicit Channels(const Slab& slab)
      : slab_(slab),
        pieces_(
            std::clamp<i64>(slab.run == 1 ? slab.rows / slab.row_grain() : 1, 1, thread_count())),
        stride_(round_up(slab.channels, 16)),
        memory_(stride_ * (2 * pieces_ * sizeof(double) + 4 * sizeof(T))) {
    plain = memory_.as<double>(), weighted = plain + stride_;
    centre = reinterpret_cast<T*>(plain + 2 * pieces_ * stride_);
    scale = centre + stride_, shift = scale + stride_, grad_scale = shift + stride_;
  }

  double *plain, *weighted;
  T *centre, *scale, *shift, *grad_scale;

  [[gnu::noinline]] void sum(const T* x, const T* grad) {
    std::fill_n(plain, 2 * pieces_ * stride_, 0);
    parallel_tasks(pieces_, [&](i64 piece) {
      double* sums = plain + 2 * piece * stride_;
      (grad ? add_moments<T, true> : add_moments<T, false>)(slab_, slab_.rows * piece / pieces_,
                                                            slab_.rows * (piece + 1) / pieces_, x,
                                                            grad, centre, sums, sums + stride_);
    });
    for (i64 piece = 1; piece < pieces_; ++piece) {
      for (i64 i = 0; i < 2 * stride_; ++i) plain[i] += plain[2 * piece * stride_ + i];
    }
  }

  // out = (x - centre) scale + shift, plus grad grad_scale.
  [[gnu::noinline]] void apply(T* out, const T* x, const T* grad) const {
    parallel_tasks(pieces_, [&](i64 piece) {
      for (i64 row = slab_.rows * piece / pieces_; row < slab_.rows * (piece + 1) / pieces_;
           ++row) {
        const i64 at = slab_.offset + row * slab_.row_stride;
        apply_to_row(out + at, x + at, grad ? grad + at : nullptr);
      }
    });
  }

 private:
  // Ends on a whole vector that overlaps the one before, as a partial store can be slow.
  template <class Body>
  TP_INLINE static void sweep(i64 length, const Body& body) {
    if (length < kLanes<T>) return body(Place<T, false>{0, length});
    for (i64 at = 0; at < length - kLanes<T>; at += kLanes<T>) body(Place<T, true>{at, kLanes<T>});
    body(Place<T, true>{length - kLanes<T>, kLanes<T>});
  }

  [[gnu::flatten]] void apply_to_row(T* out, const T* x, const T* grad) const {
    const i64 run = slab_.run, channels = slab_.channels;
    const T *centres = centre, *scales = scale, *shifts = shift, *grad_scales = grad_scale;
    if (run == 1) {
      return sweep(channels, [=](auto at) {
        const Vec<T> value = (at.read(x) - at.read(centres)) * at.read(scales) + at.read(shifts);
        at.write(out, grad ? value + at.read(grad) * at.read(grad_scales) : value);
      });
    }
    for (i64 c = 0, line = 0; c < channels; ++c, line += run) {
      const T origin = centres[c], factor = scales[c], addend = shifts[c];
      const T grad_factor = grad ? grad_scales[c] : 0;
      sweep(run, [=](auto at) {
        const Vec<T> value = (at.read(x + line) - origin) * factor + addend;
        at.write(out + line, grad ? value + at.read(grad + line) * grad_factor : value);
      });
    }
  }

  const Slab& slab_;
  i64 pieces_, stride_;
  Workspace memory_;
};

// An argument or an output that may be None, in which case `data` is null.
template <class T>
struct Operand {
  std::optional<ChannelLayout> memory;
  T* data = nullptr;

  [[gnu::noinline]] Operand(const char* name, const Value& value, i64 count, Use use = Use::Read,
                            bool channels_last = false) {
    if (value.is_none()) return;
    expect_elements(name, value.tensor(), count);
    data = memory.emplace(value.tensor(), dtype_of<T>, channels_last, use).template as<T>();
  }
  [[gnu::noinline]] ~Operand() = default;

  void write_back() const {
    if (memory) memory->write_back();
  }
};

double total_of(const double* values, i64 count) {
  if (count > 16) return sum_line<double>(count, [&](auto place) { return place.read(values); });
  double total = 0;
  for (i64 i = 0; i < count; ++i) total += values[i];
  return total;
}

// A mean that is large beside the deviation would cost the variance its digits, so then a second
// pass is centred on it.
template <class T>
void measure(Channels<T>& channels, const Slab& slab, const Shape& shape, const T* x, T* means,
             T* variances) {
  const i64 size = shape.group_size;
  const double share = 1 / shape.group_elements();
  std::fill_n(channels.centre, slab.channels, 0);
  bool precise = false;
  for (int pass = 0; pass < 2 && !precise; ++pass) {
    precise = true;
    channels.sum(x, nullptr);
    for (i64 c = 0, group = 0; c < slab.channels; c += size, ++group) {
      const double drift = total_of(channels.plain + c, size) * share;
      const double variance = total_of(channels.weighted + c, size) * share - drift * drift;
      if (!pass || std::isfinite(drift)) means[group] = channels.centre[c] + drift;
      precise &= std::isfinite(variance) && drift * drift <= 4 * variance;
      variances[group] = variance < 0 ? 0 : variance;
      std::fill_n(channels.centre + c, size, means[group]);
    }
  }
}

template <class T>
void normalise(const Call& call, const Shape& shape) {
  const i64 numel = call[0].tensor().numel, count = shape.samples * shape.groups;
  const Operand<T> input("input", call[0], numel, Use::Read, shape.channels_last),
      weight("weight", call[1], shape.channels), bias("bias", call[2], shape.channels),
      given_mean("mean", call[3], count), given_variance("variance", call[4], count),
      out("the result", call.outs[0], numel, Use::Write, shape.channels_last),
      mean("mean", call.outs[1], count, Use::Write),
      variance("variance", call.outs[2], count, Use::Write);
  const T eps = call[6].real();
  const bool fixed = given_mean.data && given_variance.data;
  if (fixed) {
    std::copy_n(given_mean.data, count, mean.data);
    std::copy_n(given_variance.data, count, variance.data);
  }
  shape.for_slabs(fixed, [&](const Slab& slab) {
    Channels<T> channels(slab);
    const i64 first = slab.sample * shape.groups + slab.first_channel / shape.group_size;
    if (!fixed)
      measure(channels, slab, shape, input.data, mean.data + first, variance.data + first);
    for (i64 c = 0, group = first; c < slab.channels; ++group) {
      const T rstd = 1 / std::sqrt(variance.data[group] + eps);
      const T centre = mean.data[group];
      T *centres = channels.centre, *scales = channels.scale;
      for (const i64 end = c + shape.group_size; c < end; ++c)
        centres[c] = centre, scales[c] = rstd;
    }
    along_line<T>(slab.channels, [&](auto place) {
      T *scales = channels.scale + place.at, *shifts = channels.shift + place.at;
      if (weight.data) store(scales, load(scales) * place.read(weight.data + slab.first_channel));
      store(shifts, bias.data ? place.read(bias.data + slab.first_channel) : Vec<T>{});
    });
    channels.apply(out.data, input.data, nullptr);
  });
  out.write_back(), mean.write_back(), variance.write_back();
}

template <class T>
void differentiate(const Call& call, const Shape& shape) {
  const i64 numel = call[1].tensor().numel, count = shape.samples * shape.groups;
  const Operand<T> grad("grad", call[0], numel, Use::Read, shape.channels_last),
      input("input", call[1], numel, Use::Read, shape.channels_last),
      weight("weight", call[2], shape.channels), mean("mean", call[3], count),
      variance("variance", call[4], count),
      out("grad_input", call.outs[0], numel, Use::Write, shape.channels_last),
      grad_weight("grad_weight", call.outs[1], shape.channels, Use::Write),
      grad_bias("grad_bias", call.outs[2], shape.channels, Use::Write);
  const bool fixed = call[5].flag();
  const double eps = call[7].real(), share = 1 / shape.group_elements();
  // What each sample gives to the gradients of the weight and the bias.
  const Workspace memory(2 * shape.samples * shape.channels * sizeof(double));
  double* terms = memory.as<double>();
  shape.for_slabs(false, [&](const Slab& slab) {
    Channels<T> channels(slab);
    const i64 size = shape.group_size;
    const i64 first = slab.sample * shape.groups + slab.first_channel / size;
    const auto weight_of = [&](i64 c) {
      return weight.data ? weight.data[slab.first_channel + c] : 1;
    };
    for (i64 c = 0, group = first; c < slab.channels; c += size) {
      std::fill_n(channels.centre + c, size, mean.data[group++]);
    }
    channels.sum(input.data, grad.data);
    double* term = terms + 2 * (slab.sample * shape.channels + slab.first_channel);
    for (i64 begin = 0, group = first; begin < slab.channels; begin += size, ++group) {
      const double rstd = 1 / std::sqrt(variance.data[group] + eps);
      double plain = 0, weighted = 0;
      for (i64 c = begin; c < begin + size; ++c) {
        plain += weight_of(c) * channels.plain[c], weighted += weight_of(c) * channels.weighted[c];
        *term++ = channels.weighted[c] * rstd, *term++ = channels.plain[c];
      }
      for (i64 c = begin; c < begin + size; ++c) {
        channels.grad_scale[c] = weight_of(c) * rstd;
        channels.scale[c] = fixed ? channels.grad_scale[c] : -weighted * share * rstd * rstd * rstd;
        channels.shift[c] = fixed ? 0 : -plain * share * rstd;
        if (fixed) channels.centre[c] = 0;
      }
    }
    if (!out.data) return;
    fixed ? channels.apply(out.data, grad.data, nullptr)
          : channels.apply(out.data, input.data, grad.data);
  });
  for (i64 sample = 1, width = 2 * shape.channels; sample < shape.samples; ++sample) {
    for (i64 i = 0; i < width; ++i) terms[i] += terms[sample * width + i];
  }
  for (i64 c = 0; c < shape.channels; ++c) {
    if (grad_weight.data) grad_weight.data[c] = terms[2 * c];
    if (grad_bias.data) grad_bias.data[c] = terms[2 * c + 1];
  }
  out.write_back(), grad_weight.write_back(), grad_bias.write_back();
}

}  // namespace

// Empty inputs are left to the decompositions.
TP_KERNEL(_channel_norm) {
  const View& input = call[0].tensor();
  if (!input.numel) return false;
  for (int i = 0; i < 3; ++i) call.out(i);  // none may be None
  with_arithmetic_type(input.dtype, [&]<class T> { normalise<T>(call, Shape(input, call[5])); });
  return true;
}

TP_KERNEL(_channel_norm_backward) {
  const View& input = call[1].tensor();
  if (!input.numel) return false;
  for (int i : {0, 3, 4}) call[i].tensor();  // none may be None
  with_arithmetic_type(input.dtype,
                       [&]<class T> { differentiate<T>(call, Shape(input, call[6])); });
  return true;
}

}  // namespace tp::cpu::TP_ISA
