// Updates several lists of tensors in place, element by element, in one fork of the pool.
#pragma once

#include <functional>

#include "kernel/call.h"

namespace tp::cpu {

// Parameters, their gradients, and an optimizer's states. A state's list may be empty.
struct TensorLists {
  static constexpr int kCount = 5, kGradients = 1;
  std::span<const View> lists[kCount];

  // Whether the tensors at each index have one floating dtype and one dense layout. Throws if the
  // lengths of the lists differ.
  bool are_alike() const;

  // Gets `count` matching elements of the tensors at `index`, null for an empty list. They are
  // doubles for float64, and floats otherwise.
  using Update = std::function<void(size_t index, void* const* data, i64 count)>;

  // With `flush`, subnormal numbers count as zero. States that decay end up among them, and
  // arithmetic on them can be a hundred times slower.
  void update(bool flush, const Update& body) const;
};

}  // namespace tp::cpu
