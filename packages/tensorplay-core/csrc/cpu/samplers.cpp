// Samplers that take a fixed number of words for each element.
#include <cmath>
#include <numbers>
#include <optional>

#include "cpu/generator.h"

namespace tp::cpu {
namespace {

using namespace baseline;
using Work = Generator::Work;

void require_real(DType dtype) {
  if (is_complex(dtype) || is_float8(dtype)) {
    fail(ErrorKind::Unsupported, "does not support dtype ", dtype);
  }
}

void require_positive(const char* name, double value) {
  if (!(value > 0))
    fail(ErrorKind::Runtime, "expects ", name, " > 0.0, but found ", name, "=", value);
}

// Samples computed in double precision, and rounded once on the way to their tensor.
class Samples {
 public:
  explicit Samples(const View& out) : ordered_(out) {
    if (out.dtype == DType::Float64 || !is_floating(out.dtype)) {
      wide_.emplace(ordered_.view, Dense<double>::Use::Write);
    } else {
      narrow_.emplace(ordered_.view, Dense<float>::Use::Write);
    }
  }
  void set(i64 i, double value) const {
    wide_ ? void(wide_->data()[i] = value) : void(narrow_->data()[i] = float(value));
  }
  void write_back() const { wide_ ? wide_->write_back() : narrow_->write_back(); }

 private:
  InMemoryOrder ordered_;
  std::optional<Dense<double>> wide_;
  std::optional<Dense<float>> narrow_;
};

// Each sample is `quantile(u, a, b)` of a uniform double u.
bool fill_by_inversion(const View& out, const Value& state, double a, double b,
                       double (*quantile)(double, double, double)) {
  const Samples samples(out);
  Generator(state).generate(out.numel, 2, Work::Heavy, [&](auto* words, i64 first, i64 count) {
    for (i64 i = 0; i < count; ++i) samples.set(first + i, quantile(unit<double>(words, i), a, b));
  });
  samples.write_back();
  return true;
}

int significant_bits(DType dtype) {
  switch (dtype) {
    case DType::Bool: return 1;
    case DType::BFloat16: return 8;
    case DType::Float16: return 11;
    case DType::Float32: return 24;
    case DType::Float64: return 53;
    default: return 8 * size_of(dtype) - !is_unsigned(dtype);
  }
}

// Integers in [low, low + span), where a span of 0 stands for 2^64.
struct Range {
  i64 low;
  uint64_t span;

  // Moves in each end that a float of this many bits would round out of the range.
  void fit_to_float(int bits) {
    const auto step_at = [&](__int128 value) {
      const int width = std::bit_width(uint64_t(value < 0 ? -value : value));
      return __int128(1) << std::max(width - bits, 0);
    };
    const auto rounded = [&](__int128 value) {
      const __int128 step = step_at(value), tie_up = step > 1 ? step / 2 - !(value & step) : 0;
      return (value + tie_up) & -step;
    };
    __int128 from = low, to = from + span;
    if (rounded(from + 1) < from) from = rounded(from + 1) + step_at(from + 1);
    if (rounded(to - 1) >= to) to = rounded(to - 1) - step_at(to - 1);
    if (from >= to) {
      fail(ErrorKind::Runtime, "the dtype is too coarse for the ", span, " integers from ", low);
    }
    low = i64(from), span = uint64_t(to - from);
  }
};

// Fisher-Yates. One word per swap would be visibly biased in a very long permutation, so that is
// built from the inside out with two.
template <class T>
void fill_permutation(const View& out, const Value& state) {
  const Dense<T> dense(out, Dense<T>::Use::Write);
  T* items = dense.data();
  const i64 total = out.numel;
  for (i64 i = 0; i < total; ++i) items[i] = T(i);
  if (total < UINT32_MAX / 20) {
    Generator(state).generate(total - 1, 1, Work::Light,
                              [=](uint32_t* words, i64 first, i64 count) {
                                for (i64 i = 0; i < count; ++i)
                                  words[i] %= uint32_t(total - first - i);
                                for (i64 i = 0; i < count; ++i)
                                  std::swap(items[first + i], items[first + i + words[i]]);
                              });
  } else {
    Generator(state).generate(total, 2, Work::Light, [=](uint32_t* words, i64 first, i64 count) {
      for (i64 i = 0; i < count; ++i) {
        std::swap(items[first + i], items[wide_word(words + 2 * i) % uint64_t(first + i + 1)]);
      }
    });
  }
  dense.write_back();
}

// Each addition waits for the one before, so several rows run side by side.
template <int kRows, class T>
void accumulate_shares(const T* __restrict weights, T* __restrict shares, i64 classes) {
  T totals[kRows] = {};
  for (i64 i = 0; i < classes; ++i) {
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      shares[row * classes + i] = totals[row] += weights[row * classes + i];
    }
  }
  for (const T total : totals) {
    const auto is_invalid = [](T x) { return !(x >= 0) | (x > std::numeric_limits<T>::max()); };
    int any_invalid = 0;
    for (i64 i = 0; i < classes; ++i) any_invalid |= is_invalid(weights[i]), shares[i] /= total;
    if (any_invalid) {
      fail(ErrorKind::Runtime, "invalid multinomial distribution: a weight is ",
           double(*std::find_if(weights, weights + classes, is_invalid)));
    }
    if (total == 0 || std::isinf(total)) {
      fail(ErrorKind::Runtime, "invalid multinomial distribution: the weights sum to ",
           double(total));
    }
    weights += classes, shares += classes;
  }
}

template <class T>
void fill_categories(const View& out, const View& input, const Value& state) {
  const Dense<T> weights(input);
  const i64 classes = input.shape[1], draws = out.shape[1];
  Scratch<T> scratch(input.numel);
  T* shares = scratch.data();
  parallel_for(input.shape[0], 8192 / classes + 4, [&](i64 row, i64 end) {
    for (; row + 4 <= end; row += 4) {
      accumulate_shares<4>(weights.data() + row * classes, shares + row * classes, classes);
    }
    for (; row < end; ++row) {
      accumulate_shares<1>(weights.data() + row * classes, shares + row * classes, classes);
    }
  });
  Generator(state).generate(out.numel, 2, Work::Heavy, [&](auto* words, i64 first, i64 count) {
    // Each step of a search waits for memory, so several searches advance together.
    constexpr i64 kTogether = 32;
    for (i64 begin = 0; begin < count; begin += kTogether) {
      const i64 searches = std::min(kTogether, count - begin);
      i64* found = out.as<i64>() + first + begin;
      double draw[kTogether];
      const T* rows[kTogether];
      for (i64 i = 0; i < searches; ++i) {
        // Above zero, so that a leading class with no weight is never drawn.
        draw[i] = std::max(unit<double>(words, begin + i), 0x1p-54);
        rows[i] = shares + (first + begin + i) / draws * classes, found[i] = 0;
      }
      for (i64 length = classes; length > 1; length -= length / 2) {
        for (i64 i = 0; i < searches; ++i) {
          found[i] += length / 2 & -i64(rows[i][found[i] + length / 2 - 1] < draw[i]);
        }
      }
    }
  });
}

}  // namespace

void fill_normal_by_pairs(const View& out, double mean, double deviation, bool exponentiate,
                          const Value& state) {
  const Samples samples(out);
  const auto set = [&](i64 i, double standard) {
    const double value = std::fma(standard, deviation, mean);
    samples.set(i, exponentiate ? std::exp(value) : value);
  };
  Generator generator(state);
  const i64 start = generator.state.has_spare_normal != 0, rest = out.numel - start;
  if (start) set(0, generator.state.spare_normal);
  double spare = 0;
  generator.generate((rest + 1) / 2, 4, Work::Heavy, [&](auto* words, i64 first, i64 count) {
    for (i64 i = 0; i < count; ++i) {
      const double angle = 2 * std::numbers::pi * unit<double>(words, 2 * i);
      const double radius = std::sqrt(-2 * std::log1p(-unit<double>(words, 2 * i + 1)));
      const double cosine = radius * std::cos(angle), sine = radius * std::sin(angle);
      const i64 at = start + 2 * (first + i);
      set(at, cosine);
      at + 1 < out.numel ? set(at + 1, sine) : void(spare = sine);
    }
  });
  generator.state.spare_normal = spare, generator.state.has_spare_normal = rest % 2;
  samples.write_back();
}

TP_KERNEL(_log_normal) {
  require_floating(call.out().dtype);
  require_positive("std", call[2].real());
  fill_normal_by_pairs(call.out(), call[1].real(), call[2].real(), true, call[3]);
  return true;
}

TP_KERNEL(_exponential) {
  require_floating(call.out().dtype);
  require_positive("lambda", call[1].real());
  // 1 - u is exact, so the slower log1p would gain nothing.
  return fill_by_inversion(call.out(), call[2], -1 / call[1].real(), 0,
                           [](double u, double scale, double) { return scale * std::log(1 - u); });
}

TP_KERNEL(_cauchy) {
  require_floating(call.out().dtype);
  require_positive("sigma", call[2].real());
  return fill_by_inversion(call.out(), call[3], call[1].real(), call[2].real(),
                           [](double u, double median, double sigma) {
                             return std::fma(sigma, std::tan(std::numbers::pi * (u - 0.5)), median);
                           });
}

TP_KERNEL(_geometric) {
  require_real(call.out().dtype);
  const double p = call[1].real();
  if (!(p > 0 && p < 1)) fail(ErrorKind::Runtime, "expects p to be in (0, 1), but got p=", p);
  return fill_by_inversion(call.out(), call[2], std::log1p(-p), 0,
                           [](double u, double log_miss, double) {
                             return std::ceil(std::log(std::max(u, 0x1p-54)) / log_miss);
                           });
}

TP_KERNEL(_random) {
  const InMemoryOrder out(call.out());
  const DType dtype = out.view.dtype;
  require_real(dtype);
  const int bits = significant_bits(dtype);
  Range range{0, bits == 64 ? 0 : (uint64_t(1) << bits) + is_floating(dtype)};
  bool two_words = bits > 32;
  if (!call[1].is_none() || !call[2].is_none()) {
    range = {call[1].integer(), call[2].number().as<uint64_t>()};
    if (!range.span) range.low = 0;  // the words themselves cover the range
    if (is_floating(dtype) && range.span) range.fit_to_float(bits);
    two_words = !range.span || range.span >= 1 << 28;
  }
  const Dense<i64> dense(out.view, Dense<i64>::Use::Write);
  const bool masks = !(range.span & (range.span - 1));
  // A 32-bit remainder by two multiplications: Lemire, Kaser and Kurz (2019).
  const uint64_t reciprocal = masks ? 0 : UINT64_MAX / range.span + 1;
  Generator(call[3]).generate(
      out.view.numel, 1 + two_words, Work::Light,
      [=, to = dense.data()](const uint32_t* words, i64 first, i64 count) {
        for (i64 i = 0; i < count; ++i) {
          const uint64_t word = two_words ? wide_word(words + 2 * i) : words[i];
          to[first + i] =
              range.low + (masks ? word & (range.span - 1)
                           : two_words
                               ? word % range.span
                               : uint64_t(__uint128_t(reciprocal * word) * range.span >> 64));
        }
      });
  dense.write_back();
  return true;
}

TP_KERNEL(_randperm) {
  const View& out = call.out();
  require_real(out.dtype);
  const int bits = significant_bits(out.dtype);
  if (bits < 63 && out.numel > (i64(1) << bits) + is_floating(out.dtype)) {
    fail(ErrorKind::Runtime, "n is ", out.numel, ", which is too large for dtype ", out.dtype);
  }
  (bits <= 31 ? fill_permutation<int32_t> : fill_permutation<i64>)(out, call[1]);
  return true;
}

TP_KERNEL(_multinomial) {
  const View &out = call.out(), &input = call[0].tensor();
  require_floating(input.dtype);
  require_fit(out.dtype == DType::Int64 && out.contiguous && out.ndim == 2 && input.ndim == 2 &&
              out.shape[0] == input.shape[0] && out.shape[1] == call[1].integer() && input.numel);
  (input.dtype == DType::Float64 ? fill_categories<double> : fill_categories<float>)(out, input,
                                                                                     call[2]);
  return true;
}

}  // namespace tp::cpu
