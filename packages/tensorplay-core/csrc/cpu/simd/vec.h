// One vector type for every instruction set, on the compiler's vector extensions: operators,
// comparisons and `mask ? a : b` work lane by lane, and scalars broadcast.
#pragma once

#include <cstring>

#include "cpu/registry.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TP_INLINE [[gnu::always_inline]] inline

namespace tp::cpu::TP_ISA {

inline constexpr Isa kIsa = Isa::TP_ISA;
inline constexpr int kVectorBytes = kIsa == Isa::avx512 ? 64 : kIsa == Isa::avx2 ? 32 : 16;
inline constexpr int kRegisters = kIsa == Isa::avx512 || kIsa == Isa::neon ? 32 : 16;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount = kLanes<T>>
using Vec = typename VectorOf<T, kCount>::type;

template <class T>
TP_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
TP_INLINE Vec<T> load(const T* from) {
  Vec<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T>
TP_INLINE void store(T* to, Vec<T> vector) {
  std::memcpy(to, &vector, sizeof vector);
}

#if defined(__AVX512BW__)
// Clamped, as the other instruction sets' masks are by nature: bzhi reads only its index's low
// byte.
template <class T>
TP_INLINE __mmask64 first_bytes(i64 count) {
  return _bzhi_u64(~0ull, (count < 0 ? 0 : count > kLanes<T> ? kLanes<T> : count) * sizeof(T));
}
#endif

// The first `count` lanes (0 to kLanes) from memory and the rest `filler`. Reads nothing else.
template <class T>
TP_INLINE Vec<T> load_first(const T* from, i64 count, T filler = 0) {
#if defined(__AVX512BW__)
  return Vec<T>(_mm512_mask_loadu_epi8(__m512i(splat(filler)), first_bytes<T>(count), from));
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) >= 4) {
    const auto mask = Vec<int>{0, 1, 2, 3, 4, 5, 6, 7} < int(count * (sizeof(T) / 4));
    const auto loaded = _mm256_maskload_epi32(reinterpret_cast<const int*>(from), __m256i(mask));
    return Vec<T>(mask ? Vec<int>(loaded) : Vec<int>(splat(filler)));
  }
#endif
  Vec<T> vector = splat(filler);
  for (i64 lane = 0; lane < count; ++lane) vector[lane] = from[lane];
  return vector;
#endif
}

template <class T>
TP_INLINE void store_first(T* to, Vec<T> vector, i64 count) {
#if defined(__AVX512BW__)
  _mm512_mask_storeu_epi8(to, first_bytes<T>(count), __m512i(vector));
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) >= 4) {
    const auto mask = Vec<int>{0, 1, 2, 3, 4, 5, 6, 7} < int(count * (sizeof(T) / 4));
    return _mm256_maskstore_epi32(reinterpret_cast<int*>(to), __m256i(mask), __m256i(vector));
  }
#endif
  for (i64 lane = 0; lane < count; ++lane) to[lane] = vector[lane];
#endif
}

// Combines all lanes by halving. `combine` is called with vectors of every width down to one.
template <class V, class Combine>
TP_INLINE auto fold_lanes(V vector, Combine combine) {
  using T = std::remove_reference_t<decltype(vector[0])>;
  if constexpr (sizeof(V) == sizeof(T)) {
    return T(vector[0]);
  } else {
    Vec<T, sizeof(V) / sizeof(T) / 2> halves[2];
    std::memcpy(halves, &vector, sizeof vector);
    return fold_lanes(combine(halves[0], halves[1]), combine);
  }
}

template <class V>
TP_INLINE auto sum_lanes(V vector) {
  return fold_lanes(vector, [](auto a, auto b) { return a + b; });
}

}  // namespace tp::cpu::TP_ISA
