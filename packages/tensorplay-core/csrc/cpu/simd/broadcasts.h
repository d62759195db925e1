// Row loops for int64, whose values cost the most to lay out. `map_elements` builds them only for
// float32.
#pragma once

#include "cpu/pointwise.h"

namespace tp::cpu::TP_ISA {

// For a function of two operands that does not depend on their sign.
template <class Function>
bool try_int64_rows(const Call& call, Function) {
  if (call.compute != DType::Int64) return false;
  PointwiseLoop loop = ElementLoops<Function, Types<uint64_t>>::kAll[0];
  loop.row_loops = kRowLoops<Function, uint64_t, uint64_t, 0, 1>.data();
  run_pointwise(call, loop, {});
  return true;
}

}  // namespace tp::cpu::TP_ISA
