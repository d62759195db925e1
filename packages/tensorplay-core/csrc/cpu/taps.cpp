#include "cpu/taps.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "cpu/copy.h"
#include "cpu/registry.h"

namespace tp::cpu {
namespace {

template <class T>
using Span = typename Taps<T>::Span;

// Keys' cubic convolution kernel.
template <class T>
T cubic(T x, T sharpness) {
  x = std::abs(x);
  if (x < 1) return ((sharpness + 2) * x - (sharpness + 3)) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * sharpness : 0;
}

double sinc(double x) { return x ? std::sin(x * std::numbers::pi) / (x * std::numbers::pi) : 1; }

template <class T>
T bump(int radius, T x) {
  if (radius == 1) return std::max<T>(1 - std::abs(x), 0);
  return radius == 2 ? cubic<T>(x, -0.5) : std::abs(x) < 3 ? sinc(x) * sinc(x / 3) : 0;
}

i64 floor_within(double x, i64 low, i64 high) {
  return x >= double(high) ? high : x > double(low) ? i64(x) - (double(i64(x)) > x) : low;
}

enum class Divisor { One, Covered, Padded };

template <class T>
void slide(Span<T>& span, const Axis& axis, i64 at, Divisor divisor) {
  const i64 start = at * axis.stride - axis.padding, step = axis.dilation;
  const i64 skipped = start < 0 ? (step - 1 - start) / step : 0, room = axis.source - start;
  span.first = start + skipped * step;
  span.count = std::min(axis.kernel, step == 1 ? room : (room + step - 1) / step) - skipped;
  if (divisor == Divisor::Covered) span.divisor = span.count;
  if (divisor == Divisor::Padded) span.divisor = std::min(axis.kernel, room + axis.padding);
}

// Taps that fall outside the source add their weight to its edge.
template <class T>
void interpolate(Span<T>& span, const Axis& axis, T place, int radius) {
  const i64 last = axis.source - 1;
  if (radius == 1) place = std::max<T>(place, 0);
  const i64 below = floor_within(place, -1, last);
  const T fraction = std::min<T>(place - below, 1);
  span.first = std::max<i64>(below - radius + 1, 0);
  span.count = std::min(axis.width, std::min(below + radius, last) - span.first + 1);
  if (radius == 1 && span.count == 2) {
    span.weights[0] = 1 - fraction, span.weights[1] = fraction;
    return;
  }
  for (int tap = 1 - radius; tap <= radius; ++tap) {
    span.weights[std::clamp<i64>(below + tap - span.first, 0, span.count - 1)] +=
        radius == 2 ? cubic<T>(fraction - tap, -0.75)
        : tap       ? fraction
                    : 1 - fraction;
  }
}

// The filter widens as the image shrinks, so that every source element counts.
template <class T>
void smooth(Span<T>& span, const Axis& axis, T centre, T scale, int radius) {
  const T stretch = std::max<T>(scale, 1), reach = radius * stretch, shrink = 1 / stretch;
  span.first = floor_within(centre - reach + 0.5, 0, axis.source);
  span.count =
      std::min(axis.width, floor_within(centre + reach + 0.5, 0, axis.source) - span.first);
  T total = 0;
  for (i64 tap = 0; tap < span.count; ++tap) {
    total += span.weights[tap] = bump<T>(radius, (span.first + tap - centre + 0.5) * shrink);
  }
  for (i64 tap = 0; total && tap < span.count; ++tap) span.weights[tap] /= total;
}

}  // namespace

std::span<const Axis> axes_from(Ints fields) {
  constexpr size_t kFields = sizeof(Axis) / sizeof(i64);
  const std::span axes(reinterpret_cast<const Axis*>(fields.data()), fields.size() / kFields);
  bool valid = !axes.empty() && axes.size() <= 3 && fields.size() % kFields == 0;
  for (const Axis& axis : axes) {
    i64 taps;
    valid &= std::min({axis.source, axis.target, axis.width, axis.per, axis.dilation}) > 0 &&
             std::min({axis.stride, axis.kernel, axis.padding}) >= 0 &&
             !__builtin_mul_overflow(axis.target, axis.width, &taps);
  }
  if (!valid) fail(ErrorKind::Runtime, "cannot resample along the axes ", fields);
  return axes;
}

template <class T>
[[gnu::flatten]] Taps<T>::Taps(std::string_view filter, const Axis& axis)
    : source(axis.source), target(axis.target), step(axis.dilation), spans(target) {
  const auto fill = [&](bool has_weights, const auto& place) {
    weighted = has_weights;
    const i64 size = weighted ? target * axis.width : axis.width;
    weights = Buffer<T>(size);
    std::fill_n(weights.data(), size, T(!weighted));
    for (i64 at = 0; at < target; ++at) {
      Span& span = spans[at] = {0, 1, weights.data() + weighted * at * axis.width, 1};
      place(span, at);
      if (span.first < 0 || span.first >= source) span.first = span.count = 0;
      const i64 room = source - span.first;
      span.count = std::clamp<i64>(span.count, 0,
                                   std::min(axis.width, step == 1 ? room : (room - 1) / step + 1));
    }
  };
  // Places are worked out in T, as PyTorch's are: the rounding shows in large images.
  const T scale = double(axis.stride) / double(axis.per);
  const int radius = filter.ends_with("linear") ? 1 : filter.ends_with("cubic") ? 2 : 3;
  if (filter == "window" || filter == "mean" || filter == "padded mean") {
    const Divisor divisor = filter == "window" ? Divisor::One
                            : filter == "mean" ? Divisor::Covered
                                               : Divisor::Padded;
    fill(false, [&](Span& span, i64 at) { slide<T>(span, axis, at, divisor); });
  } else if (filter == "adaptive") {
    fill(false, [&](Span& span, i64 at) {
      span.first = __int128(at) * source / target;
      span.divisor = span.count = (__int128(at + 1) * source - 1) / target + 1 - span.first;
    });
  } else if (filter == "nearest" || filter == "nearest-exact") {
    const double shift = filter == "nearest" ? 0 : 0.5;
    fill(false, [&](Span& span, i64 at) {
      span.first = floor_within(float(scale * (at + shift)), 0, source - 1);
    });
  } else if (filter.starts_with("smooth")) {
    fill(true,
         [&](Span& span, i64 at) { smooth<T>(span, axis, scale * (at + 0.5), scale, radius); });
  } else if (radius < 3) {
    const double shift = filter.starts_with("aligned") ? 0 : 0.5;
    fill(true, [&](Span& span, i64 at) {
      interpolate<T>(span, axis, scale * (at + shift) - shift, radius);
    });
  } else {
    fail(ErrorKind::Value, "there is no filter named '", filter, "'");
  }
}

template <class T>
bool Taps<T>::is_identity() const {
  if (source != target) return false;
  for (i64 at = 0; at < target; ++at) {
    const Span& span = spans[at];
    if (at < span.first || at >= span.first + span.count || span.divisor != 1) return false;
    for (i64 tap = 0; tap < span.count; ++tap) {
      if (span.weights[tap] != T(span.first + tap * step == at)) return false;
    }
  }
  return true;
}

template <class T>
Taps<T> Taps<T>::transposed() const {
  const auto each_tap = [&](const auto& visit) {
    for (i64 at = 0; at < target; ++at) {
      const Span& span = spans[at];
      for (i64 tap = 0; tap < span.count; ++tap) visit(span.first + tap * step, at, tap);
    }
  };
  Taps result;
  result.source = target, result.target = source, result.spans = Buffer<Span>(source);
  std::fill_n(result.spans.data(), source, Span{0, 0, nullptr, 1});
  each_tap([&](i64 from, i64 at, i64) {
    Span& span = result.spans[from];
    if (!span.count) span.first = at;
    span.count = at - span.first + 1;
  });
  if (!weighted && step == 1) {
    // A target gives each of its sources the same share, so long windows need no long table.
    result.weights = Buffer<T>(target);
    for (i64 at = 0; at < target; ++at) result.weights[at] = 1 / spans[at].divisor;
    for (i64 at = 0; at < source; ++at)
      result.spans[at].weights = result.weights.data() + result.spans[at].first;
    return result;
  }
  i64 size = 0;
  for (i64 at = 0; at < source; ++at) size += result.spans[at].count;
  result.weights = Buffer<T>(size);
  T* next = result.weights.data();
  for (i64 at = 0; at < source; ++at) {
    next = std::fill_n(result.spans[at].weights = next, result.spans[at].count, T(0));
  }
  each_tap([&](i64 from, i64 at, i64 tap) {
    const Span& span = result.spans[from];
    span.weights[at - span.first] = spans[at].weights[tap] / spans[at].divisor;
  });
  return result;
}

template <class T>
Taps<T> Taps<T>::for_bytes(std::string_view filter, const Axis& axis) {
  Taps result(filter, axis);
  if (!result.weighted) return result;
  const Taps<double> exact(filter, axis);
  const double* weights = exact.weights.data();
  const i64 size = axis.target * axis.width;
  const double largest = *std::max_element(weights, weights + size);
  double unit = 1;
  while (unit < 0x1p22 && largest * unit * 2 + 0.5 < 0x1p15) unit *= 2;
  for (i64 at = 0; at < size; ++at) result.weights[at] = std::round(weights[at] * unit) / unit;
  for (i64 at = 0; at < axis.target; ++at) {
    result.spans[at].first = exact.spans[at].first, result.spans[at].count = exact.spans[at].count;
  }
  return result;
}

template struct Taps<float>;
template struct Taps<double>;

TP_KERNEL(_taps) {
  const Axis& axis = axes_from(call[1].ints())[0];
  const i64 size = axis.target * axis.width;
  if (call.out(0).numel != size || call.out(1).numel != size) {
    fail(ErrorKind::Runtime, "expected room for ", size, " taps, but got ", call.out().sizes());
  }
  return with_type_among<float, double>(call.out(1).dtype, [&]<class T> {
    const std::string_view filter = call[0].text();
    const Taps<T> taps =
        call[2].dtype() == DType::UInt8 ? Taps<T>::for_bytes(filter, axis) : Taps<T>(filter, axis);
    const Dense<i64> places(call.out(0), Dense<i64>::Use::Write);
    const Dense<T> weights(call.out(1), Dense<T>::Use::Write);
    for (i64 at = 0, slot = 0; at < axis.target; ++at) {
      const Span<T>& span = taps.spans[at];
      for (i64 tap = 0; tap < axis.width; ++tap, ++slot) {
        places.data()[slot] = tap < span.count ? span.first + tap * taps.step : -1;
        weights.data()[slot] = tap < span.count ? span.weights[tap] / span.divisor : 0;
      }
    }
    places.write_back(), weights.write_back();
  });
}

}  // namespace tp::cpu
