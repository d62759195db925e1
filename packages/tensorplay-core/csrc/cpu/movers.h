// The inner loops of indexing: elements that are copied, or combined into their destination.
#pragma once

#include "kernel/call.h"

namespace tp::cpu {

// Steps and offsets count elements.
struct Mover {
  // Element i goes from `from[i * from_step]` to `to[i * to_step]`.
  void (*run)(char* to, i64 to_step, const char* from, i64 from_step, i64 count);
  // Element i goes from `from[i * from_step]` to `to[offsets[i]]`, in order.
  void (*spread)(char* to, const i64* offsets, const char* from, i64 from_step, i64 count);
};

// `reduce` is "assign", "sum", "prod", "amax" or "amin".
Mover mover_for(std::string_view reduce, DType dtype);

// An element whose type does not matter.
template <int kSize>
struct Bytes {
  char bytes[kSize];
};

// Calls `body.template operator()<Bytes<size>>()`. False if no element has that size.
template <class Body>
bool with_size(i64 size, const Body& body) {
  switch (size) {
    case 1: return body.template operator()<Bytes<1>>(), true;
    case 2: return body.template operator()<Bytes<2>>(), true;
    case 4: return body.template operator()<Bytes<4>>(), true;
    case 8: return body.template operator()<Bytes<8>>(), true;
    case 16: return body.template operator()<Bytes<16>>(), true;
    default: return false;
  }
}

[[noreturn]] void fail_out_of_bounds(ErrorKind kind, i64 index, int dim, i64 size);

// Indices are resolved this many at a time, so that their offsets stay in the first-level cache.
inline constexpr i64 kIndexBlock = 256;

}  // namespace tp::cpu
