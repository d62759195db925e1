// The samplers that training runs often: uniform, normal and Bernoulli.
#include "cpu/generator.h"
#include "cpu/simd/vector_math.h"

namespace tp::cpu::TP_ISA {
namespace {

using Work = Generator::Work;

// A complex tensor seen as a real one, with a last dimension of two.
class AsReal {
 public:
  explicit AsReal(const View& source) : view(source) {
    if (!is_complex(source.dtype)) return;
    const int last = source.ndim;
    require_fit(last < kMaxDims);
    for (int i = 0; i < last; ++i) shape_[i] = source.shape[i], strides_[i] = 2 * source.strides[i];
    shape_[last] = 2, strides_[last] = 1;
    const DType dtype = source.dtype == DType::Complex64 ? DType::Float32 : DType::Float64;
    view = {source.data, shape_, strides_, 2 * source.numel, last + 1, dtype, source.contiguous};
  }

  View view;

 private:
  i64 shape_[kMaxDims], strides_[kMaxDims];
};

// Samples that would round up to `high` become `low`, which keeps the range half open.
template <class T>
void fill_uniform(const View& out, double from, double to, const Value& state) {
  const T low = T(from), range = T(to) - low;
  T ceiling = T(to);
  const auto check_narrow = [&]<class Narrow>() {
    // The least float that rounds to the same narrow value as `high`.
    const Narrow top(ceiling);
    Narrow below = top;
    below.bits = float(top) > 0 ? top.bits - 1 : (top.bits | 0x8000) + 1;
    ceiling = 0.5f * float(top) + 0.5f * float(below);
    if (float(Narrow(ceiling)) != float(top)) ceiling = std::nextafter(ceiling, T(INFINITY));
    return std::isfinite(float(top)) && std::isfinite(float(Narrow(low)));
  };
  const bool representable = out.dtype == DType::Float16 ? check_narrow.template operator()<Half>()
                             : out.dtype == DType::BFloat16
                                 ? check_narrow.template operator()<BrainHalf>()
                                 : true;
  if (!(from <= to) || !representable || !std::isfinite(range)) {
    fail(ErrorKind::Runtime, "expects a range [from, to) that ", out.dtype,
         " can hold, but found from=", from, " and to=", to);
  }
  const Dense<T> dense(out, Dense<T>::Use::Write);
  Generator(state).generate(
      out.numel, kWordsPer<T>, Work::Light,
      [=, data = dense.data()](const uint32_t* __restrict words, i64 first, i64 count) {
        for (i64 i = 0; i < count; ++i) {
          const T value = unit<T>(words, i) * range + low;
          data[first + i] = value >= ceiling ? low : value;
        }
      });
  dense.write_back();
}

// The Taylor series of sin(x) / x (from power 1) or cos(x) (from power 0), given x squared.
template <int kPower, int kLastPower, class V>
TP_INLINE V alternating_series(V square, Lane<V> coefficient = 1) {
  if constexpr (kPower >= kLastPower) {
    return splat(coefficient);
  } else {
    const Lane<V> next = -coefficient / ((kPower + 1) * (kPower + 2));
    return alternating_series<kPower + 2, kLastPower>(square, next) * square + coefficient;
  }
}

// Box-Muller, in place. An angle in turns reduces exactly, and serves both sine and cosine.
template <class V>
TP_INLINE void box_muller(V& first, V& second) {
  using T = Lane<V>;
  constexpr T kRounder = detail::Format<T>::kRounder;
  constexpr int kLastPower = sizeof(T) == 4 ? 8 : 16, kTopBit = 8 * sizeof(T) - 1;
  const V radius = sqrt(-2 * log(1 - first)), quarters = 4 * second + kRounder;
  const V angle = (4 * second - (quarters - kRounder)) * (std::numbers::pi_v<T> / 2);
  const V sine = angle * alternating_series<1, kLastPower>(angle * angle);
  const V cosine = alternating_series<0, kLastPower>(angle * angle);
  const Bits<V> quadrant = Bits<V>(quarters), odd = (quadrant & 1) != 0;
  first = radius * V(Bits<V>(odd ? sine : cosine) ^ ((quadrant + 1) & 2) << (kTopBit - 1));
  second = radius * V(Bits<V>(odd ? cosine : sine) ^ (quadrant & 2) << (kTopBit - 1));
}

// In each group of 16 uniform numbers, number i is paired with number i + 8.
constexpr int kGroup = 16, kHalf = kGroup / 2;

template <class T>
[[gnu::noinline]] void normal_groups(const uint32_t* __restrict words, T* __restrict to, i64 groups,
                                     T mean, T deviation) {
  constexpr i64 kBatch = 16;
  T first[kBatch * kHalf], second[kBatch * kHalf], units[kBatch * kGroup];
  for (; groups > 0; groups -= kBatch) {
    const int count = std::min(groups, kBatch);
    for (int i = 0; i < count * kGroup; ++i) units[i] = unit<T>(words, i);
    // An odd count repeats its last group, to fill the widest vector.
    for (int group = 0; group < count + count % 2; ++group) {
      const T* from = units + std::min(group, count - 1) * kGroup;
      std::memcpy(first + group * kHalf, from, sizeof(T) * kHalf);
      std::memcpy(second + group * kHalf, from + kHalf, sizeof(T) * kHalf);
    }
    for (int i = 0; i < count * kHalf; i += kLanes<T>) {
      Vec<T> a = load(first + i), b = load(second + i);
      box_muller(a, b);
      store(first + i, a * deviation + mean), store(second + i, b * deviation + mean);
    }
    for (int group = 0; group < count; ++group, to += kGroup, words += kGroup * kWordsPer<T>) {
      std::memcpy(to, first + group * kHalf, sizeof(T) * kHalf);
      std::memcpy(to + kHalf, second + group * kHalf, sizeof(T) * kHalf);
    }
  }
}

template <class T>
void fill_normal(const View& out, T mean, T deviation, const Value& state) {
  const Dense<T> dense(out, Dense<T>::Use::Write);
  Generator generator(state);
  generator.generate(out.numel / kGroup, kGroup * kWordsPer<T>, Work::Heavy,
                     [&](const uint32_t* words, i64 first, i64 count) {
                       normal_groups(words, dense.data() + first * kGroup, count, mean, deviation);
                     });
  if (const i64 rest = out.numel % kGroup) {
    // One more group overwrites the end. Before it, PyTorch discards the words of the partial
    // group, except for float16 and bfloat16.
    uint32_t words[kGroup * kWordsPer<T>];
    if (out.dtype == dtype_of<T>) generator.draw(words, rest * kWordsPer<T>);
    generator.draw(words, kGroup * kWordsPer<T>);
    normal_groups(words, dense.data() + out.numel - kGroup, 1, mean, deviation);
  }
  dense.write_back();
}

void require_probability(double p) {
  if (!(p >= 0 && p <= 1)) fail(ErrorKind::Runtime, "expects p to be in [0, 1], but got p=", p);
}

// Writes `one` where a uniform double is below p.
template <class Element>
void fill_mask(Element* to, i64 total, Element one, double p, const Value& state) {
  // The double has 21 bits of one word above the 32 of the next, so integers can be compared.
  const uint64_t limit = uint64_t(std::ceil(p * 0x1p53));
  const int32_t high_limit = int32_t(limit >> 32);
  const uint32_t low_limit = uint32_t(limit);
  Generator(state).generate(
      total, 2, Work::Light, [=](const uint32_t* __restrict words, i64 first, i64 count) {
        for (i64 i = 0; i < count; ++i) {
          const int32_t high = (words[2 * i] & 0x1fffff) - (words[2 * i + 1] < low_limit);
          to[first + i] = high < high_limit ? one : 0;
        }
      });
}

template <class T>
void fill_bernoulli(const View& out, const View& chances, const Value& state) {
  const Dense<T> dense(chances);
  const T* p = dense.data();
  int invalid = 0;
  for (i64 i = 0; i < out.numel; ++i) invalid |= !(p[i] >= 0) | !(p[i] <= 1);
  for (i64 i = 0; invalid && i < out.numel; ++i) require_probability(p[i]);
  const Dense<T> result(out, Dense<T>::Use::Write);
  Generator(state).generate(
      out.numel, kWordsPer<T>, Work::Light,
      [=, to = result.data()](const uint32_t* __restrict words, i64 first, i64 count) {
        for (i64 i = 0; i < count; ++i) to[first + i] = unit<T>(words, i) < p[first + i] ? 1 : 0;
      });
  result.write_back();
}

}  // namespace

TP_KERNEL(_uniform) {
  const AsReal real(call.out());
  const InMemoryOrder out(real.view);
  require_floating(out.view.dtype);
  (out.view.dtype == DType::Float64
       ? fill_uniform<double>
       : fill_uniform<float>)(out.view, call[1].real(), call[2].real(), call[3]);
  return true;
}

TP_KERNEL(_normal) {
  const AsReal real(call.out());
  const View& out = real.view;
  require_floating(out.dtype);
  const double mean = call[1].real();
  double deviation = call[2].real();
  if (!(deviation >= 0)) fail(ErrorKind::Runtime, "expects std >= 0.0, but found std ", deviation);
  if (is_complex(call.out().dtype)) deviation /= std::numbers::sqrt2;
  if (out.numel < kGroup || !out.contiguous) {
    fill_normal_by_pairs(out, mean, deviation, false, call[3]);
  } else if (out.dtype == DType::Float64) {
    fill_normal<double>(out, mean, deviation, call[3]);
  } else {
    fill_normal<float>(out, mean, deviation, call[3]);
  }
  return true;
}

TP_KERNEL(_bernoulli) {
  const InMemoryOrder ordered(call.out());
  const View& out = ordered.view;
  if (is_complex(out.dtype) || is_float8(out.dtype)) {
    fail(ErrorKind::Unsupported, "does not support dtype ", out.dtype);
  }
  if (call[1].is_tensor()) {
    const InMemoryOrder p(call[1].tensor(), call.out());
    require_floating(p.view.dtype);
    (p.view.dtype == DType::Float64 ? fill_bernoulli<double> : fill_bernoulli<float>)(out, p.view,
                                                                                      call[2]);
    return true;
  }
  const double p = call[1].real();
  require_probability(p);
  if (size_of(out.dtype) == 4 && out.contiguous) {
    const uint32_t one = is_floating(out.dtype) ? std::bit_cast<uint32_t>(1.0f) : 1;
    fill_mask(out.as<uint32_t>(), out.numel, one, p, call[2]);
  } else {
    const Dense<bool> mask(out, Dense<bool>::Use::Write);
    fill_mask<uint8_t>(mask.view().as<uint8_t>(), out.numel, 1, p, call[2]);
    mask.write_back();
  }
  return true;
}

}  // namespace tp::cpu::TP_ISA
