// The inner loops of indexing: elements that are copied, or combined into their destination.
#pragma once

#include "cpu/walk.h"

namespace tp::cpu {

// A dimension that is indexed.
struct Axis {
  i64 size, stride;
  int dim;
  ErrorKind error;
  bool wraps;  // whether negative indices count from the end

  i64 offset(i64 index) const {
    if (uint64_t(index) < uint64_t(size)) [[likely]]
      return index * stride;
    if (wraps && index < 0 && index >= -size) return (index + size) * stride;
    reject(index, size, dim, error);
  }

  // Throws if any index is out of bounds.
  void check(const View& index) const;

 private:
  [[noreturn]] static void reject(i64 index, i64 size, int dim, ErrorKind error);
};

// Operands: the indexed tensor (with stride 0 along the axis), the indices, the other tensor.
using IndexedWalk = Walk<3>;

// Fills the contiguous `to`, in the order of the walk.
void gather_elements(const IndexedWalk& walk, char* to, const View& from, const i64* indices,
                     Axis axis);

// Steps count elements.
struct Mover {
  // Element i goes from `from[i * from_step]` to `to[i * to_step]`.
  void (*run)(char* to, i64 to_step, const char* from, i64 from_step, i64 count);
  // In the order of the walk. Indices are checked as they are used, since `to` may overlap them.
  void (*scatter)(const IndexedWalk& walk, char* to, const i64* indices, const char* from,
                  Axis axis);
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

}  // namespace tp::cpu
