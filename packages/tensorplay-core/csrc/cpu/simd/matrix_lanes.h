// Widening and transposing in registers. A piece is 16 bytes, within which shuffles are cheap.
#pragma once

#include <utility>

#include "cpu/simd/vec.h"

namespace tp::cpu::TP_ISA {

template <class T>
inline constexpr int kPieceLanes = 16 / sizeof(T);
template <class T>
using Piece = Vec<T, kPieceLanes<T>>;

// Loads `kCount` elements of T, or of a 16-bit float type as float.
template <class T, int kCount = kLanes<T>, class Stored>
TP_INLINE Vec<T, kCount> load_widened(const Stored* from) {
  if constexpr (std::is_same_v<T, Stored>) {
    Vec<T, kCount> vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  } else {
    using Floats = Vec<float, kCount>;
    using Words = Vec<uint32_t, kCount>;
    constexpr bool kIsHalf = std::is_same_v<Stored, Half>;
#if defined(__AVX512F__)
    if constexpr (kCount == 16) {
      const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
      return kIsHalf ? Floats(_mm512_maskz_cvtph_ps(0xffff, bits))
                     : Floats(Words(_mm512_maskz_cvtepu16_epi32(0xffff, bits)) << 16);
    }
#endif
#if defined(__AVX2__)
    if constexpr (kCount == 8) {
      const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
      return kIsHalf ? Floats(_mm256_cvtph_ps(bits))
                     : Floats(Words(_mm256_cvtepu16_epi32(bits)) << 16);
    } else if constexpr (kCount == 4) {
      const __m128i bits = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
      return kIsHalf ? Floats(_mm_cvtph_ps(bits)) : Floats(_mm_unpacklo_epi16(__m128i{}, bits));
    }
#elif defined(__aarch64__)
    if constexpr (kCount == 4) {
      const uint16x4_t bits = vld1_u16(&from->bits);
      return kIsHalf ? Floats(vcvt_f32_f16(vreinterpret_f16_u16(bits)))
                     : Floats(vshll_n_u16(bits, 16));
    }
#endif
    const Words words = __builtin_convertvector(
        (load_widened<uint16_t, kCount>(reinterpret_cast<const uint16_t*>(from))), Words);
    if (!kIsHalf) return Floats(words << 16);
    // Scaling moves the exponent to float's bias, and normalises subnormals on the way.
    const Floats magnitude = Floats((words & 0x7fff) << 13) * 0x1p112f;
    const Words special = Words(magnitude >= 65536.0f) & 0x7f800000;
    return Floats(Words(magnitude) | special | (words & 0x8000) << 16);
  }
}

// The first `count` lanes, and zeros.
template <class T, class Stored>
TP_INLINE Vec<T> load_first_widened(const Stored* from, i64 count) {
  if constexpr (std::is_same_v<T, Stored>) {
    return load_first(from, count);
  } else {
    Stored padded[kLanes<T>] = {};
    std::memcpy(padded, from, count * sizeof(Stored));
    return load_widened<T>(padded);
  }
}

// A vector whose pieces lie `stride` elements apart.
template <class T, class Stored>
TP_INLINE Vec<T> load_pieces(const Stored* from, i64 stride) {
  Piece<T> pieces[kVectorBytes / 16];
#pragma GCC unroll 4
  for (int i = 0; i < kVectorBytes / 16; ++i) {
    pieces[i] = load_widened<T, kPieceLanes<T>>(from + i * stride);
  }
#if defined(__AVX512F__)
  __m512 joined = _mm512_castps128_ps512(__m128(pieces[0]));
  joined = _mm512_insertf32x4(joined, __m128(pieces[1]), 1);
  joined = _mm512_insertf32x4(joined, __m128(pieces[2]), 2);
  return Vec<T>(_mm512_insertf32x4(joined, __m128(pieces[3]), 3));
#elif defined(__AVX2__)
  return Vec<T>(_mm256_set_m128(__m128(pieces[1]), __m128(pieces[0])));
#else
  return load(reinterpret_cast<const T*>(pieces));
#endif
}

template <class T>
TP_INLINE void store_pieces(T* to, i64 stride, Vec<T> vector) {
  const auto put = [&](int i, auto piece) { std::memcpy(to + i * stride, &piece, 16); };
#if defined(__AVX512F__)
  const __m512 whole = __m512(vector);
  put(0, _mm512_maskz_extractf32x4_ps(15, whole, 0));
  put(1, _mm512_maskz_extractf32x4_ps(15, whole, 1));
  put(2, _mm512_maskz_extractf32x4_ps(15, whole, 2));
  put(3, _mm512_maskz_extractf32x4_ps(15, whole, 3));
#elif defined(__AVX2__)
  put(0, _mm256_castps256_ps128(__m256(vector))), put(1, _mm256_extractf128_ps(__m256(vector), 1));
#else
  Piece<T> pieces[kVectorBytes / 16];
  std::memcpy(pieces, &vector, sizeof vector);
  for (int i = 0; i < kVectorBytes / 16; ++i) put(i, pieces[i]);
#endif
}

// Within each piece, alternates the lanes of the lower (0) or upper (1) halves of a and b.
template <int kHalf, class V, size_t... kLane>
TP_INLINE V interleave(V a, V b, std::index_sequence<kLane...>) {
  constexpr int kPiece = 16 / sizeof(a[0]), kCount = sizeof...(kLane);
  constexpr auto source = [](int lane) {
    return lane / kPiece * kPiece + kHalf * kPiece / 2 + lane % kPiece / 2 + lane % 2 * kCount;
  };
#if defined(__clang__)
  return __builtin_shufflevector(a, b, source(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){source(kLane)...});
#endif
}

template <int kHalf, class V>
TP_INLINE V interleave(V a, V b) {
  return interleave<kHalf>(a, b, std::make_index_sequence<sizeof(V) / sizeof(a[0])>());
}

// The even (0) or odd (1) lanes of a, and then those of b.
template <int kFirst, class V>
TP_INLINE V every_other(V a, V b) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (kFirst + 2 * kLane)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){int(kFirst + 2 * kLane)...});
#endif
  }(std::make_index_sequence<sizeof(V) / sizeof(a[0])>());
}

// Transposes the square that each piece forms with those beside it in the other vectors.
template <class V, int kCount>
TP_INLINE void transpose_pieces(V (&rows)[kCount]) {
  if constexpr (kCount == 2) {
    const V low = interleave<0>(rows[0], rows[1]);
    rows[1] = interleave<1>(rows[0], rows[1]), rows[0] = low;
  } else {
    const V even_low = interleave<0>(rows[0], rows[2]), even_high = interleave<1>(rows[0], rows[2]);
    const V odd_low = interleave<0>(rows[1], rows[3]), odd_high = interleave<1>(rows[1], rows[3]);
    rows[0] = interleave<0>(even_low, odd_low), rows[1] = interleave<1>(even_low, odd_low);
    rows[2] = interleave<0>(even_high, odd_high), rows[3] = interleave<1>(even_high, odd_high);
  }
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <class T>
TP_INLINE Piece<T> sum_each(const Vec<T>* vectors) {
  const auto merge = [](Vec<T> a, Vec<T> b) { return interleave<0>(a, b) + interleave<1>(a, b); };
  Vec<T> merged;
  if constexpr (kPieceLanes<T> == 2) {
    merged = merge(vectors[0], vectors[1]);
  } else {
    merged = merge(merge(vectors[0], vectors[2]), merge(vectors[1], vectors[3]));
  }
  Piece<T> pieces[kVectorBytes / 16];
  std::memcpy(pieces, &merged, sizeof merged);
#pragma GCC unroll 4
  for (int i = 1; i < kVectorBytes / 16; ++i) pieces[0] += pieces[i];
  return pieces[0];
}

}  // namespace tp::cpu::TP_ISA
