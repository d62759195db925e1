// Floats narrower than float32. They only store: arithmetic widens them first.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace tp {

// What a format does with the codes that IEEE 754 gives to infinity and negative zero.
enum class Specials {
  Ieee,                // the top exponent holds infinity and NaN
  Finite,              // no infinity, so overflow saturates; all ones is NaN
  FiniteUnsignedZero,  // no infinity, so overflow is NaN; the code of negative zero is NaN
};

template <class Bits, int kMantissa, int kBias, Specials kSpecials>
struct SmallFloat {
  Bits bits;

  SmallFloat() = default;
  explicit SmallFloat(float value) : bits(encode(value)) {}

  explicit operator float() const {
    const uint32_t magnitude = bits & kAllOnes;
    if (kSpecials == Specials::FiniteUnsignedZero ? bits == kSign : magnitude > kLargest) {
      if (kSpecials != Specials::Ieee || magnitude != kLargest + 1) {
        return std::numeric_limits<float>::quiet_NaN();
      }
      return (bits & kSign ? -1.0f : 1.0f) * std::numeric_limits<float>::infinity();
    }
    const float value = magnitude >> kMantissa
                            ? std::bit_cast<float>((magnitude << kDropped) + kRebias)
                            : float(magnitude) * kSubnormalStep;
    return bits & kSign ? -value : value;
  }

 private:
  static constexpr uint32_t kSign = 1u << (sizeof(Bits) * 8 - 1);
  static constexpr uint32_t kAllOnes = kSign - 1;
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kRebias = uint32_t(127 - kBias) << 23;
  static constexpr uint32_t kLargest = kSpecials == Specials::Ieee ? kAllOnes - (1u << kMantissa)
                                       : kSpecials == Specials::Finite ? kAllOnes - 1
                                                                       : kAllOnes;
  static constexpr float kSubnormalStep =
      std::bit_cast<float>(uint32_t(128 - kBias - kMantissa) << 23);

  static Bits encode(float value) {
    const uint32_t wide = std::bit_cast<uint32_t>(value), absolute = wide & 0x7fffffff;
    const uint32_t sign = wide >> 31 ? kSign : 0;
    uint32_t magnitude;
    if (absolute < kRebias + (1u << 23)) {
      // Adding a float whose last bit weighs one step makes the hardware do the rounding.
      constexpr float anchor = kSubnormalStep * float(1 << 23);
      magnitude = std::bit_cast<uint32_t>(std::bit_cast<float>(absolute) + anchor) -
                  std::bit_cast<uint32_t>(anchor);
    } else {
      const uint32_t half_to_even = (1u << (kDropped - 1)) - 1 + ((absolute >> kDropped) & 1);
      magnitude = (absolute - kRebias + half_to_even) >> kDropped;
    }
    if constexpr (kSpecials == Specials::FiniteUnsignedZero) {
      return Bits(magnitude > kLargest ? kSign : magnitude ? sign | magnitude : 0);
    } else {
      if (absolute > 0x7f800000) return Bits(sign | kAllOnes);
      constexpr uint32_t overflow = kSpecials == Specials::Ieee ? kLargest + 1 : kLargest;
      return Bits(sign | (magnitude > kLargest ? overflow : magnitude));
    }
  }
};

using Half = SmallFloat<uint16_t, 10, 15, Specials::Ieee>;
using E5M2 = SmallFloat<uint8_t, 2, 15, Specials::Ieee>;
using E4M3FN = SmallFloat<uint8_t, 3, 7, Specials::Finite>;
using E4M3FNUZ = SmallFloat<uint8_t, 3, 8, Specials::FiniteUnsignedZero>;
using E5M2FNUZ = SmallFloat<uint8_t, 2, 16, Specials::FiniteUnsignedZero>;

// bfloat16: the upper half of a float32.
struct BrainHalf {
  uint16_t bits;

  BrainHalf() = default;
  explicit BrainHalf(float value) {
    const uint32_t wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : uint16_t((wide + 0x7fff + ((wide >> 16) & 1)) >> 16);
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// A bare exponent: a power of two, with no sign and no zero.
struct E8M0FNU {
  uint8_t bits;

  E8M0FNU() = default;
  explicit E8M0FNU(float value) {
    const uint32_t absolute = std::bit_cast<uint32_t>(value) & 0x7fffffff;
    bits = absolute >= 0x7f800000 ? 255 : absolute == 1u << 22 ? 0 : (absolute + (1u << 22)) >> 23;
  }
  explicit operator float() const {
    if (bits == 255) return std::numeric_limits<float>::quiet_NaN();
    return std::bit_cast<float>(bits ? uint32_t(bits) << 23 : 1u << 22);
  }
};

}  // namespace tp
