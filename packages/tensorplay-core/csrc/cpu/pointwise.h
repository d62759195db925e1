// Pointwise kernels. An op gives a function of single elements and the types to compile it for:
//
//   TP_KERNEL(hypot) { return map_elements<Floats>(call, TP_LIFT(std::hypot), {.cost = 16}); }
//
// The function's parameters take the call's leading arguments, tensors and numbers alike. Only a
// loop over dense arrays is compiled; one driver does the broadcasting, casting and threading.
#pragma once

#include <array>
#include <utility>

#include "cpu/loop_nest.h"

// An overloaded function as an object.
#define TP_LIFT(function) [](auto... x) -> decltype(function(x...)) { return function(x...); }

// Lets the loop that follows be vectorised without checks that its arrays overlap.
#if defined(__clang__)
#define TP_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define TP_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace tp::cpu {

struct PointwiseOptions {
  int cost = 1;                // of one element, in vectorised additions
  bool round_numbers = false;  // numbers are rounded to float16 or bfloat16 as tensors are
  bool float8 = false;         // float8 is accepted
};

// A loop over rows, in each of which some operands have one value. Strides count bytes.
using RowLoop = void (*)(char* const* arrays, const i64* row_strides, i64 rows, i64 columns);

struct PointwiseLoop {
  void (*run)(char* const* arrays, i64 count);  // the result, then the operands
  DType dtype, result;
  int arity;
  bool has_condition = false;  // the first operand is bool, whatever `dtype` is
  const RowLoop* row_loops = nullptr;

  // Bit i of `fixed` is set if operand i has one value in a row. Without such a loop, the value is
  // laid out in memory.
  RowLoop for_rows(unsigned fixed) const { return row_loops ? row_loops[fixed] : nullptr; }
};

void run_pointwise(const Call& call, const PointwiseLoop& loop, PointwiseOptions options);

// Runs the loop of the call's dtype. Failing that, small floats take float32's, complex64 takes
// complex128's, and an integer takes the first wider signed type's, or else that of its own size.
// False if there is none.
bool try_pointwise(const Call& call, std::span<const PointwiseLoop> loops,
                   PointwiseOptions options);

[[noreturn]] void fail_unsupported(DType dtype);

// Fails if `dtype` cannot hold the number. Unsigned types wrap small negative integers.
void check_fits(const Number& number, DType dtype);

template <class... T>
struct Types {
  template <class... More>
  using And = Types<T..., More...>;
};

using Complex64 = std::complex<float>;
using Complex128 = std::complex<double>;
using Float = Types<float>;
using Double = Types<double>;
using Floats = Types<float, double>;
using Complexes = Types<Complex128>;
using Inexact = Floats::And<Complex128>;
using Integers = Types<int32_t, i64, uint64_t>;
using Reals = Floats::And<uint8_t, int32_t, i64, uint64_t>;
// For ops whose bits do not depend on whether an integer is signed.
using Words = Types<uint8_t, uint16_t, uint32_t, uint64_t>;
using Numbers = Floats::And<uint8_t, uint16_t, uint32_t, uint64_t, Complex64, Complex128>;

template <class T, size_t>
using Repeated = T;

// How many parameters of type T the function takes.
template <class Function, class T, class... Taken>
constexpr int arity_of() {
  static_assert(sizeof...(Taken) + 1 < kMaxOperands, "the function does not accept this type");
  if constexpr (std::is_invocable_v<Function, T, Taken...>) {
    return sizeof...(Taken) + 1;
  } else {
    return arity_of<Function, T, T, Taken...>();
  }
}

template <class Function, class Result, class... T>
[[gnu::always_inline]] inline void apply_to_elements(Stored<Result>* out, i64 count,
                                                     const T*... operands) {
  // The result may be the same array as an operand, but never overlaps one partly.
  TP_INDEPENDENT_ITERATIONS
  for (i64 i = 0; i < count; ++i) out[i] = Result(Function()(operands[i]...));
}

template <class Function, class Result, class T, unsigned kFixed, size_t... kIndex>
void apply_to_rows(char* const* arrays, const i64* row_strides, i64 rows, i64 columns) {
  char* results = arrays[0];
  const char* operands[] = {arrays[kIndex + 1]...};
  const i64 result_stride = row_strides[0], strides[] = {row_strides[kIndex + 1]...};
  for (; rows--; results += result_stride, ((operands[kIndex] += strides[kIndex]), ...)) {
    const T firsts[] = {*reinterpret_cast<const T*>(operands[kIndex])...};
    TP_INDEPENDENT_ITERATIONS
    for (i64 i = 0; i < columns; ++i) {
      reinterpret_cast<Stored<Result>*>(results)[i] = Result(
          Function()(kFixed >> kIndex & 1 ? firsts[kIndex]
                                          : reinterpret_cast<const T*>(operands[kIndex])[i]...));
    }
  }
}

// The first of three or more operands is too seldom fixed to build loops for.
template <class Function, class Result, class T, size_t... kIndex>
inline constexpr auto kRowLoops = []<unsigned... kEach>(std::integer_sequence<unsigned, kEach...>) {
  const auto loop = []<unsigned kFixed>() -> RowLoop {
    if constexpr (kFixed && (kFixed % 2 == 0 || (kFixed == 1 && sizeof...(kIndex) == 2))) {
      return apply_to_rows<Function, Result, T, kFixed, kIndex...>;
    }
    return nullptr;
  };
  return std::array{loop.template operator()<kEach>()...};
}(std::make_integer_sequence<unsigned, 1 << sizeof...(kIndex)>());

template <class Function, class T, size_t... kIndex>
constexpr PointwiseLoop element_loop(std::index_sequence<kIndex...>) {
  // C++ widens narrow integers, so only bool and a complex number's part count as another type.
  using Returned = std::invoke_result_t<Function, Repeated<Stored<T>, kIndex>...>;
  using Result = std::conditional_t<std::is_same_v<Returned, bool> || kIsComplex<T>, Returned, T>;
  const auto run = [](char* const* arrays, i64 count) {
    apply_to_elements<Function, Result>(reinterpret_cast<Stored<Result>*>(arrays[0]), count,
                                        reinterpret_cast<const Stored<T>*>(arrays[kIndex + 1])...);
  };
  PointwiseLoop loop{run, dtype_of<T>, dtype_of<Result>, sizeof...(kIndex)};
  if constexpr (std::is_same_v<T, float> && sizeof...(kIndex) > 1) {
    loop.row_loops = kRowLoops<Function, Result, T, kIndex...>.data();
  }
  return loop;
}

template <class Function, class List>
struct ElementLoops;
template <class Function, class... T>
struct ElementLoops<Function, Types<T...>> {
  static constexpr PointwiseLoop kAll[] = {
      element_loop<Function, T>(std::make_index_sequence<arity_of<Function, Stored<T>>()>())...};
};

// False if the call's dtype is not served by the list, so that another function can be tried.
template <class List, class Function>
bool try_elements(const Call& call, Function, PointwiseOptions options = {}) {
  return try_pointwise(call, ElementLoops<Function, List>::kAll, options);
}

template <class List, class Function>
bool map_elements(const Call& call, Function function, PointwiseOptions options = {}) {
  if (!try_elements<List>(call, function, options)) fail_unsupported(call.compute);
  return true;
}

// The cost of a call to the C library for each element.
inline constexpr PointwiseOptions kLibraryCall{.cost = 32};

}  // namespace tp::cpu
