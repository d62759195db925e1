// Running sums, products and extremes along one dimension.
#include <cmath>

#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/registry.h"
#include "cpu/walk.h"

namespace tp::cpu {
namespace {

// A scan has a State, the state it starts from, and `step`, which takes in one element and returns
// the running result.

template <class T>
using Accumulator =
    std::conditional_t<std::is_integral_v<T>, T,
                       std::conditional_t<kIsComplex<T>, std::complex<double>, double>>;

template <class T>
struct Sum {
  using State = Accumulator<T>;
  static State start() { return State(0); }
  static T step(State& total, T value, i64) { return T(total += State(value)); }
};

template <class T>
struct Product {
  using State = Accumulator<T>;
  static State start() { return State(1); }
  static T step(State& total, T value, i64) { return T(total *= State(value)); }
};

template <class T>
struct LogSumExp {
  // The sum of exponentials is exp(peak) * (1 + rest).
  struct State {
    double peak, rest;
  };
  static State start() { return {-INFINITY, -1}; }
  static T step(State& state, T value, i64) {
    if (value > state.peak) {
      state = {value, (state.rest + 1) * std::exp(state.peak - value)};
    } else {
      state.rest += value == state.peak ? 1 : std::exp(value - state.peak);
    }
    return T(state.peak + std::log1p(T(state.rest)));
  }
};

// The angle follows the greater term, and so is not always the principal one.
template <class Part>
struct LogSumExp<std::complex<Part>> {
  using State = std::complex<double>;
  static State start() { return -INFINITY; }
  static std::complex<Part> step(State& total, std::complex<Part> value, i64) {
    State lesser(value);
    if (!(lesser.real() < total.real())) std::swap(lesser, total);
    if (lesser.real() == INFINITY) {
      total = std::log(std::exp(total) + std::exp(lesser));
    } else if (lesser.real() != -INFINITY) {
      total += std::log(1.0 + std::exp(lesser - total));
    }
    return std::complex<Part>(total);
  }
};

// The last of equals wins, and so does each NaN.
template <class T, bool kLargest>
struct Extreme {
  struct State {
    T best;
    i64 index;
  };
  static State start() {
    using Limits = std::numeric_limits<T>;
    if (Limits::has_infinity) return {kLargest ? -Limits::infinity() : Limits::infinity(), 0};
    return {kLargest ? Limits::min() : Limits::max(), 0};
  }
  static T step(State& state, T value, i64 position) {
    if (value != value || (kLargest ? value >= state.best : value <= state.best)) {
      state = {value, position};
    }
    return state.best;
  }
};
template <class T>
using Maximum = Extreme<T, true>;
template <class T>
using Minimum = Extreme<T, false>;

// Contiguous arrays of shape (outer, length, inner). A lane is one (outer, inner) position.
struct Lanes {
  const void* input;
  void* out;
  i64* indices;
  i64 length, inner;
};

template <class T, class Scan>
void scan_lanes(Lanes lanes, i64 begin, i64 end) {
  using State = typename Scan::State;
  const T* __restrict input = static_cast<const T*>(lanes.input);
  T* __restrict out = static_cast<T*>(lanes.out);
  const i64 length = lanes.length, inner = lanes.inner;
  const auto step = [=](State& state, i64 position, i64 at) {
    out[at] = Scan::step(state, input[at], position);
    if constexpr (requires { state.index; }) lanes.indices[at] = state.index;
  };
  if (inner == 1) {
    // Two rows at once, as each step waits for the one before.
    for (; begin + 2 <= end; begin += 2) {
      State first = Scan::start(), second = first;
      for (i64 i = 0, at = begin * length; i < length; ++i, ++at) {
        step(first, i, at), step(second, i, at + length);
      }
    }
    State state = Scan::start();
    for (i64 i = 0; begin < end && i < length; ++i) step(state, i, begin * length + i);
    return;
  }
  // Neighbouring lanes advance together, so memory is read in order.
  constexpr i64 kWidth = 1024;
  alignas(State) char storage[kWidth * sizeof(State)];
  State* states = reinterpret_cast<State*>(storage);
  for (i64 width; begin < end; begin += width) {
    const i64 column = begin % inner, first = (begin - column) * length + column;
    width = std::min({end - begin, inner - column, kWidth});
    std::fill_n(states, width, Scan::start());
    for (i64 i = 0; i < length; ++i) {
      for (i64 lane = 0; lane < width; ++lane) step(states[lane], i, first + i * inner + lane);
    }
  }
}

void run_scan(const View& input, int dim, void* out, i64* indices, i64 narrowest,
              void (*scan)(Lanes, i64, i64)) {
  Lanes lanes{input.data, out, indices, input.shape[dim], 1};
  for (int i = dim + 1; i < input.ndim; ++i) lanes.inner *= input.shape[i];
  const i64 count = input.numel / lanes.length;
  i64 grain = 8192 / lanes.length + 1;
  // Threads on narrow strips of columns prefetch each other's cache lines.
  if (lanes.inner > 1 && count >= 2 * grain) {
    grain =
        std::max(grain, std::min(lanes.inner, std::max<i64>(count / thread_count(), narrowest)));
  }
  parallel_for(count, grain, [&](i64 begin, i64 end) { scan(lanes, begin, end); });
}

// Other dtypes are widened to one of `Types`.
template <template <class> class Scan, class... Types>
bool scan(const Call& call, bool with_indices = false) {
  const View &out = call.out(), &input = call[0].tensor();
  const int dim = checked_dim(call[1], input);
  require_fit(same_shape(out, input) && out.dtype == input.dtype);
  i64* indices = nullptr;
  if (with_indices) {
    const View& view = call.out(1);
    require_fit(view.dtype == DType::Int64 && view.contiguous && view.numel == input.numel);
    indices = view.as<i64>();
  }
  DType wide = arithmetic_dtype(input.dtype);
  if (!is_inexact(wide) && ((wide != dtype_of<Types>) && ...)) wide = DType::Int64;
  const bool known = with_type_among<Types...>(wide, [&]<class T>() {
    const Dense<T> from(input), to(out, Dense<T>::Use::Write);
    constexpr i64 kNarrowest = std::is_same_v<Scan<T>, LogSumExp<T>> ? 32 : 1024;
    run_scan(from.view(), dim, to.data(), indices, kNarrowest, scan_lanes<T, Scan<T>>);
    to.write_back();
  });
  if (!known) fail(ErrorKind::Unsupported, "does not support dtype ", input.dtype);
  return true;
}

// Each element of a block of shape (length, inner) adds its factor times the result before it.
template <class T>
void carry_through(const T* terms, const T* factors, T* out, i64 length, i64 inner, bool forwards) {
  const i64 step = forwards ? inner : -inner;
  i64 row = forwards ? 0 : (length - 1) * inner;
  std::copy_n(terms + row, inner, out + row);
  if (inner == 1) {
    Accumulator<T> carried = terms[row];
    while (row += step, --length) {
      carried = Accumulator<T>(terms[row]) + Accumulator<T>(factors[row]) * carried;
      out[row] = T(carried);
    }
    return;
  }
  while (row += step, --length) {
    for (i64 at = row; at < row + inner; ++at) out[at] = terms[at] + factors[at] * out[at - step];
  }
}

}  // namespace

TP_KERNEL(_linear_scan) {
  const View &out = call.out(), &input = call[0].tensor(), &factors = call[1].tensor();
  const int dim = checked_dim(call[2], input);
  const bool forwards = call[3].flag();
  require_fit(same_shape(out, input) && same_shape(out, factors));
  i64 inner = 1;
  for (int i = dim + 1; i < input.ndim; ++i) inner *= input.shape[i];
  const i64 length = input.shape[dim], block = length * inner;
  return with_type_among<float, double, std::complex<float>, std::complex<double>>(
      arithmetic_dtype(out.dtype), [&]<class T>() {
        const Dense<T> terms(input), scales(factors), to(out, Dense<T>::Use::Write);
        parallel_for(input.numel / block, 8192 / block + 1, [&](i64 begin, i64 end) {
          for (i64 at = begin * block; at < end * block; at += block) {
            carry_through<T>(terms.data() + at, scales.data() + at, to.data() + at, length, inner,
                             forwards);
          }
        });
        to.write_back();
      });
}

TP_KERNEL(_cumsum) {
  return scan<Sum, float, double, int32_t, i64, std::complex<float>, std::complex<double>>(call);
}

TP_KERNEL(_cumprod) {
  return scan<Product, float, double, i64, std::complex<float>, std::complex<double>>(call);
}

TP_KERNEL(_logcumsumexp) {
  return scan<LogSumExp, float, double, std::complex<float>, std::complex<double>>(call);
}

TP_KERNEL(_cummax) { return scan<Maximum, float, double, i64, uint64_t>(call, true); }

TP_KERNEL(_cummin) { return scan<Minimum, float, double, i64, uint64_t>(call, true); }

}  // namespace tp::cpu
