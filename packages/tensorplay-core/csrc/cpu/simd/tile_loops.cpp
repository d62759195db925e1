// Moving tiles, and the common casts.
#include <utility>

#include "cpu/simd/matrix_lanes.h"
#include "cpu/tile.h"

namespace tp::cpu::TP_ISA {
namespace {

// Copies rows of `bytes` bytes in the widest pieces that fit, the last overlapping the one before.
// With kRepeat, a source row is a single T.
template <class T, bool kRepeat, int kWidth = kVectorBytes>
void move_rows(Tile to, Tile from, i64 rows, i64 bytes) {
  if constexpr (kWidth > sizeof(T)) {
    if (bytes < kWidth) return move_rows<T, kRepeat, kWidth / 2>(to, from, rows, bytes);
  }
  using Piece = Vec<T, kWidth / sizeof(T)>;
  for (; rows--; to.data += to.row_stride, from.data += from.row_stride) {
    Piece piece;
    if constexpr (kRepeat) piece = Piece{} + *reinterpret_cast<const T*>(from.data);
    const auto move_piece = [&](i64 offset) {
      if constexpr (!kRepeat) std::memcpy(&piece, from.data + offset, kWidth);
      std::memcpy(to.data + offset, &piece, kWidth);
    };
    i64 offset = 0;
    if constexpr (kWidth == kVectorBytes) {
      for (; offset + 2 * kWidth < bytes; offset += 2 * kWidth) {
        move_piece(offset);
        move_piece(offset + kWidth);
      }
    }
    if (offset + kWidth < bytes) move_piece(offset);
    move_piece(bytes - kWidth);
  }
}

template <int kSize>
[[gnu::noinline]] void move_elements(Tile to, Tile from, i64 rows, i64 columns) {
  if (columns < 8 && rows > columns) {
    std::swap(rows, columns);
    std::swap(to.row_stride, to.column_stride);
    std::swap(from.row_stride, from.column_stride);
  }
  for (; rows--; to.data += to.row_stride, from.data += from.row_stride) {
#pragma GCC unroll 4
    for (i64 column = 0; column < columns; ++column) {
      std::memmove(to.data + column * to.column_stride, from.data + column * from.column_stride,
                   kSize);
    }
  }
}

// For a source with gaps between its elements. Whole vectors are stored, as stores are the limit.
template <class T>
[[gnu::noinline]] void close_gaps(Tile to, Tile from, i64 rows, i64 columns) {
  const i64 step = from.column_stride / sizeof(T);
  for (; rows--; to.data += to.row_stride, from.data += from.row_stride) {
    T* __restrict target = reinterpret_cast<T*>(to.data);
    const T* __restrict source = reinterpret_cast<const T*>(from.data);
    i64 column = 0;
    // One of each pair, as in a complex number's part or a rotary embedding, takes a shuffle.
    if (step == 2) {
      for (; column < columns; ++column) target[column] = source[2 * column];
    }
#pragma GCC unroll 2
    for (; column + kPieceLanes<T> <= columns; column += kPieceLanes<T>) {
      const auto piece = [&]<size_t... kLane>(std::index_sequence<kLane...>) {
        return Piece<T>{source[(column + kLane) * step]...};
      }(std::make_index_sequence<kPieceLanes<T>>());
      std::memcpy(target + column, &piece, sizeof piece);
    }
    for (; column < columns; ++column) target[column] = source[column * step];
  }
}

// As `transpose`, for at least a vector's worth of columns: a vector holds several squares.
template <class T>
void transpose_by_vectors(Tile to, Tile from, i64 rows, i64 columns) {
  constexpr int kSide = kPieceLanes<T>;
  const i64 stride = from.column_stride / sizeof(T);
  for (i64 next_row = 0; next_row < rows; next_row += kSide) {
    const i64 row = std::min(next_row, rows - kSide);
    for (i64 next_column = 0; next_column < columns; next_column += kLanes<T>) {
      const i64 column = std::min(next_column, columns - kLanes<T>);
      const T* source = reinterpret_cast<const T*>(from.data) + column * stride + row;
      Vec<T> lines[kSide];
      for (int i = 0; i < kSide; ++i)
        lines[i] = load_pieces<T>(source + i * stride, kSide * stride);
      transpose_pieces(lines);
      for (int i = 0; i < kSide; ++i) {
        store(reinterpret_cast<T*>(to.data + (row + i) * to.row_stride) + column, lines[i]);
      }
    }
  }
}

// For a source whose columns are dense, in squares of 16 bytes a side: the widest at which every
// machine interleaves in one instruction. The last squares overlap those before them.
template <class T>
void transpose(Tile to, Tile from, i64 rows, i64 columns) {
  constexpr int kSide = 16 / sizeof(T);
  if constexpr (sizeof(T) >= 4 && kVectorBytes > 16) {
    if (columns >= kLanes<T>) return transpose_by_vectors<T>(to, from, rows, columns);
  }
  for (i64 next_row = 0; next_row < rows; next_row += kSide) {
    const i64 row = std::min(next_row, rows - kSide);
    for (i64 next_column = 0; next_column < columns; next_column += kSide) {
      const i64 column = std::min(next_column, columns - kSide);
      const char* source = from.data + column * from.column_stride + row * sizeof(T);
      char* target = to.data + row * to.row_stride + column * sizeof(T);
      Vec<T, kSide> lines[kSide], mixed[kSide];
      for (int i = 0; i < kSide; ++i) std::memcpy(&lines[i], source + i * from.column_stride, 16);
#pragma GCC unroll 4
      for (int round = 1; round < kSide; round *= 2) {
        for (int i = 0; i < kSide / 2; ++i) {
          mixed[2 * i] = interleave<0>(lines[i], lines[i + kSide / 2]);
          mixed[2 * i + 1] = interleave<1>(lines[i], lines[i + kSide / 2]);
        }
        for (int i = 0; i < kSide; ++i) lines[i] = mixed[i];
      }
      for (int i = 0; i < kSide; ++i) std::memcpy(target + i * to.row_stride, &lines[i], 16);
    }
  }
}

// Columns a large power of two apart evict each other from the cache before they are used up, so
// they are first copied next to each other.
template <class T>
[[gnu::noinline]] void transpose_staged(const Tile& to, const Tile& from, i64 rows, i64 columns) {
  Stage stage;
  const i64 bytes = rows * sizeof(T), step = Stage::kBytes / bytes / 16 * 16;
  for (i64 next = 0; next < columns; next += step) {
    const i64 first = std::min(next, columns - 16), count = std::min(step, columns - first);
    move_rows<uint8_t, false>(
        {stage.bytes, bytes, 1, from.dtype},
        {from.data + first * from.column_stride, from.column_stride, 1, from.dtype}, count, bytes);
    transpose<T>({to.data + first * sizeof(T), to.row_stride, sizeof(T), to.dtype},
                 {stage.bytes, sizeof(T), bytes, from.dtype}, rows, count);
  }
}

template <class T>
void move_as(const Tile& to, const Tile& from, i64 rows, i64 columns) {
  constexpr i64 kSize = sizeof(T);
  if (to.column_stride == kSize) {
    if (from.column_stride == 0) return move_rows<T, true>(to, from, rows, columns * kSize);
    if (from.row_stride == kSize && std::min(rows, columns) * kSize >= 16) {
      const bool collides = from.column_stride % 1024 == 0 && columns >= 16 && rows * kSize >= 32 &&
                            rows * kSize <= Stage::kBytes / 16;
      return collides ? transpose_staged<T>(to, from, rows, columns)
                      : transpose<T>(to, from, rows, columns);
    }
    if (columns >= 16) return close_gaps<T>(to, from, rows, columns);
  }
  move_elements<kSize>(to, from, rows, columns);
}

void move(const Tile& to, const Tile& from, i64 rows, i64 columns) {
  const int size = size_of(to.dtype);
  if (to.column_stride == size && from.column_stride == size) {
    if (columns * size < 1024) return move_rows<uint8_t, false>(to, from, rows, columns * size);
    Tile target = to, source = from;
    for (; rows--; target.data += to.row_stride, source.data += from.row_stride) {
      // The string instruction behind memmove is ten times slower on Zen 3 when the target is a few
      // bytes further into its page than the source, as it is in a roll or a pad.
      const uintptr_t lead = uintptr_t(target.data) - uintptr_t(source.data);
      if (lead > 4096 && (lead - 1) % 4096 < 63) {
        move_rows<uint8_t, false>(target, source, 1, columns * size);
      } else {
        std::memmove(target.data, source.data, columns * size);
      }
    }
    return;
  }
  switch (size) {
    case 1: return move_as<uint8_t>(to, from, rows, columns);
    case 2: return move_as<uint16_t>(to, from, rows, columns);
    case 4: return move_as<uint32_t>(to, from, rows, columns);
    case 8: return move_as<uint64_t>(to, from, rows, columns);
    default: return move_elements<16>(to, from, rows, columns);
  }
}

#if defined(__F16C__) || defined(__aarch64__)
#if defined(__AVX512F__)
constexpr int kHalves = 16;
TP_INLINE auto widen(Vec<uint16_t, 16> x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
TP_INLINE auto narrow(Vec<float, 16> x) {
  return _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}
#elif defined(__F16C__)
constexpr int kHalves = 8;
TP_INLINE auto widen(Vec<uint16_t, 8> x) { return _mm256_cvtph_ps(__m128i(x)); }
TP_INLINE auto narrow(Vec<float, 8> x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
constexpr int kHalves = 4;
TP_INLINE auto widen(Vec<uint16_t, 4> x) { return vcvt_f32_f16(float16x4_t(x)); }
TP_INLINE auto narrow(Vec<float, 4> x) { return vcvt_f16_f32(x); }
#endif

template <class To, class From>
void cast_half(void* to, const void* from, i64 count) {
  To* target = static_cast<To*>(to);
  const From* source = static_cast<const From*>(from);
#pragma GCC unroll 2
  for (; count >= kHalves; count -= kHalves, target += kHalves, source += kHalves) {
    Vec<std::conditional_t<sizeof(From) == 2, uint16_t, float>, kHalves> before;
    std::memcpy(&before, source, sizeof before);
    if constexpr (sizeof(From) == 2) {
      const auto after = widen(before);
      std::memcpy(target, &after, sizeof after);
    } else {
      const auto after = narrow(before);
      std::memcpy(static_cast<void*>(target), &after, sizeof after);
    }
  }
  for (i64 i = 0; i < (count & (kHalves - 1)); ++i) target[i] = convert<To>(source[i]);
}
#endif

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX2 has no narrowing move, and compilers spend twice these instructions in its place.
void widen_brain_half(void* to, const void* from, i64 count) {
  float* target = static_cast<float*>(to);
  const BrainHalf* source = static_cast<const BrainHalf*>(from);
#pragma GCC unroll 4
  for (; count >= 8; count -= 8, target += 8, source += 8) {
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
    store(target, Vec<float>(Vec<uint32_t>(_mm256_cvtepu16_epi32(bits)) << 16));
  }
  for (i64 i = 0; i < (count & 7); ++i) target[i] = float(source[i]);
}

void narrow_brain_half(void* to, const void* from, i64 count) {
  BrainHalf* target = static_cast<BrainHalf*>(to);
  const float* source = static_cast<const float*>(from);
  const auto rounded = [](Vec<float> x) {
    const auto bits = Vec<uint32_t>(x);
    return __m256i((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  };
  __m256 unordered{};
  i64 at = 0;
#pragma GCC unroll 2
  for (; at + 16 <= count; at += 16) {
    const Vec<float> low = load(source + at), high = load(source + at + 8);
    unordered = _mm256_or_ps(unordered, _mm256_cmp_ps(low, high, _CMP_UNORD_Q));
    const __m256i packed = _mm256_packus_epi32(rounded(low), rounded(high));
    store(&target[at].bits, Vec<uint16_t>(_mm256_permute4x64_epi64(packed, 0b11011000)));
  }
  // Rounding can carry a NaN into another value, so any NaN sends all to the general loop.
  if (_mm256_movemask_ps(unordered)) at = 0;
  if (at < count) cast_loop<BrainHalf, float>(target + at, source + at, count - at);
}
#endif

// Through int32, as few machines convert vectors to int64. Floats past its range end in a zero
// byte.
void cast_float_to_byte(void* to, const void* from, i64 count) {
  uint8_t* __restrict target = static_cast<uint8_t*>(to);
  const float* __restrict source = static_cast<const float*>(from);
  for (i64 i = 0; i < count; ++i) target[i] = uint8_t(int32_t(source[i]));
}

// The cast in either direction between Hub and one of Others.
template <class Hub, class... Others>
CastLoop find_around(DType to, DType from) {
  CastLoop found = nullptr;
  if (to == dtype_of<Hub>) {
    with_type_among<Others...>(from, [&]<class T>() { found = cast_loop<Hub, T>; });
  } else if (from == dtype_of<Hub>) {
    with_type_among<Others...>(to, [&]<class T>() { found = cast_loop<T, Hub>; });
  }
  return found;
}

CastLoop find_cast(DType to, DType from) {
  if (to == DType::UInt8 && from == DType::Float32) return cast_float_to_byte;
#if defined(__F16C__) || defined(__aarch64__)
  if (to == DType::Float32 && from == DType::Float16) return cast_half<float, Half>;
  if (to == DType::Float16 && from == DType::Float32) return cast_half<Half, float>;
#endif
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (to == DType::Float32 && from == DType::BFloat16) return widen_brain_half;
  if (to == DType::BFloat16 && from == DType::Float32) return narrow_brain_half;
#endif
  // The portable casts are built with the same instructions as these would be.
  if constexpr (kIsa != Isa::baseline && kIsa != Isa::neon) {
    const CastLoop found =
        find_around<float, bool, uint8_t, int8_t, int32_t, i64, BrainHalf, double>(to, from);
    if (found) return found;
    if (to == DType::Bool && from == DType::Float64) return cast_loop<bool, double>;
    return find_around<i64, bool, int32_t>(to, from);
  }
  return nullptr;
}

const TileLoopsRegistration registration(kIsa, {move, find_cast});

}  // namespace
}  // namespace tp::cpu::TP_ISA
