// Element types, and the C++ type that holds each.
#pragma once

#include <complex>
#include <cstdint>

#include "kernel/small_floats.h"

namespace tp {

using i64 = int64_t;

// Enumerator, C++ type, Python name, category.
#define TP_DTYPES(X)                                       \
  X(Bool, bool, bool, Boolean)                             \
  X(UInt8, uint8_t, uint8, Integer)                        \
  X(UInt16, uint16_t, uint16, Integer)                     \
  X(UInt32, uint32_t, uint32, Integer)                     \
  X(UInt64, uint64_t, uint64, Integer)                     \
  X(Int8, int8_t, int8, Integer)                           \
  X(Int16, int16_t, int16, Integer)                        \
  X(Int32, int32_t, int32, Integer)                        \
  X(Int64, int64_t, int64, Integer)                        \
  X(Float16, Half, float16, Floating)                      \
  X(BFloat16, BrainHalf, bfloat16, Floating)               \
  X(Float32, float, float32, Floating)                     \
  X(Float64, double, float64, Floating)                    \
  X(Complex64, std::complex<float>, complex64, Complex)    \
  X(Complex128, std::complex<double>, complex128, Complex) \
  X(Float8E4M3FN, E4M3FN, float8_e4m3fn, Floating)         \
  X(Float8E5M2, E5M2, float8_e5m2, Floating)               \
  X(Float8E4M3FNUZ, E4M3FNUZ, float8_e4m3fnuz, Floating)   \
  X(Float8E5M2FNUZ, E5M2FNUZ, float8_e5m2fnuz, Floating)   \
  X(Float8E8M0FNU, E8M0FNU, float8_e8m0fnu, Floating)

#define TP_ENUMERATOR(name, ...) name,
enum class DType : uint8_t { TP_DTYPES(TP_ENUMERATOR) };
#undef TP_ENUMERATOR

// Ordered as promotion climbs.
enum class Category : uint8_t { Boolean, Integer, Floating, Complex };

struct DTypeInfo {
  const char* name;
  int size;
  Category category;
};

#define TP_INFO(name, type, text, category) {#text, sizeof(type), Category::category},
inline constexpr DTypeInfo kDTypeInfo[] = {TP_DTYPES(TP_INFO)};
#undef TP_INFO
inline constexpr int kDTypeCount = sizeof(kDTypeInfo) / sizeof(DTypeInfo);

constexpr const char* name_of(DType dtype) { return kDTypeInfo[int(dtype)].name; }
constexpr int size_of(DType dtype) { return kDTypeInfo[int(dtype)].size; }
constexpr Category category_of(DType dtype) { return kDTypeInfo[int(dtype)].category; }
constexpr bool is_floating(DType dtype) { return category_of(dtype) == Category::Floating; }
constexpr bool is_complex(DType dtype) { return category_of(dtype) == Category::Complex; }
constexpr bool is_inexact(DType dtype) { return category_of(dtype) >= Category::Floating; }
constexpr bool is_float8(DType dtype) { return dtype >= DType::Float8E4M3FN; }
constexpr bool is_unsigned(DType dtype) { return dtype <= DType::UInt64; }

// The type that arithmetic runs in: floats narrower than float32 are widened.
constexpr DType arithmetic_dtype(DType dtype) {
  return is_floating(dtype) && size_of(dtype) < 4 ? DType::Float32 : dtype;
}

template <class T>
struct DTypeOf;
#define TP_DTYPE_OF(name, type, ...)            \
  template <>                                   \
  struct DTypeOf<type> {                        \
    static constexpr DType value = DType::name; \
  };
TP_DTYPES(TP_DTYPE_OF)
#undef TP_DTYPE_OF
template <class T>
inline constexpr DType dtype_of = DTypeOf<T>::value;

// Calls `body.template operator()<T>()` with the C++ type of `dtype`.
template <class Body>
decltype(auto) with_type(DType dtype, Body&& body) {
  switch (dtype) {
#define TP_CASE(name, type, ...) \
  case DType::name: return body.template operator()<type>();
    TP_DTYPES(TP_CASE)
#undef TP_CASE
  }
  __builtin_unreachable();
}

// The same for a short list of types, which is all that gets compiled. False if none matches.
template <class... Types, class Body>
bool with_type_among(DType dtype, Body&& body) {
  return ((dtype == dtype_of<Types> && (body.template operator()<Types>(), true)) || ...);
}

template <class T>
inline constexpr bool kIsComplex = is_complex(dtype_of<T>);
template <class T>
inline constexpr bool kIsSmallFloat = is_floating(dtype_of<T>) && sizeof(T) < 4;

// One element's cast, with PyTorch's results.
template <class To, class From>
inline To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kIsSmallFloat<From>) {
    return convert<To>(float(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != From(0);
  } else if constexpr (kIsComplex<From> && !kIsComplex<To>) {
    return convert<To>(value.real());
  } else if constexpr (kIsSmallFloat<To>) {
    return To(float(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_unsigned_v<To>) {
    // Negative values wrap, which a direct cast leaves undefined.
    return sizeof(To) == 8 && value > 0 ? To(value) : To(i64(value));
  } else {
    return To(value);
  }
}

}  // namespace tp
