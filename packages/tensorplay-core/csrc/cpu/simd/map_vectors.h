// Pointwise kernels whose function is written on whole vectors; see cpu/pointwise.h.
#pragma once

#include "cpu/pointwise.h"
#include "cpu/simd/vector_math.h"

namespace tp::cpu::TP_ISA {

template <class Function, class T, class... Operands>
TP_INLINE void apply_to_vectors(T* out, i64 count, const Operands*... operands) {
  i64 i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) store(out + i, Function()(load(operands + i)...));
  if (const i64 rest = count - i) {
    store_first(out + i, Function()(load_first(operands + i, rest, T(1))...), rest);
  }
}

template <class Function, class T, size_t... kIndex>
[[gnu::flatten]] void run_on_vectors(char* const* arrays, i64 count) {
  apply_to_vectors<Function>(reinterpret_cast<T*>(arrays[0]), count,
                             reinterpret_cast<const T*>(arrays[kIndex + 1])...);
}

template <class Function, class T, size_t... kIndex>
constexpr PointwiseLoop vector_loop(std::index_sequence<kIndex...>) {
  return {run_on_vectors<Function, T, kIndex...>, dtype_of<T>, dtype_of<T>, sizeof...(kIndex)};
}

template <class Function, class List>
struct VectorLoops;
template <class Function, class... T>
struct VectorLoops<Function, Types<T...>> {
  static constexpr PointwiseLoop kAll[] = {
      vector_loop<Function, T>(std::make_index_sequence<arity_of<Function, Vec<T>>()>())...};
};

// The cost of a polynomial or two.
inline constexpr PointwiseOptions kElementary{.cost = 4};

template <class List, class Function>
bool try_vectors(const Call& call, Function, PointwiseOptions options = kElementary) {
  return try_pointwise(call, VectorLoops<Function, List>::kAll, options);
}

template <class List, class Function>
bool map_vectors(const Call& call, Function function, PointwiseOptions options = kElementary) {
  if (!try_vectors<List>(call, function, options)) fail_unsupported(call.compute);
  return true;
}

}  // namespace tp::cpu::TP_ISA
