// Products with few rows, which run at the speed that b arrives from memory and so never copy it.
#pragma once

#include "cpu/simd/gemm.h"

namespace tp::cpu::TP_ISA {

inline constexpr int kThinRows = 4;

// Adds a b to c, whose columns are `c_step` apart. a has at most kThinRows rows, and b has adjacent
// rows or adjacent columns. The product's bias and `accumulate` are the caller's to apply.
template <class T>
void add_thin_product(const Product<T>& product, i64 c_step);

}  // namespace tp::cpu::TP_ISA
