// Nearest-neighbour resizing, which only moves pixels.
#pragma once

#include "kernel/call.h"

namespace tp::cpu {

// Serves a call of `_resample` with such a filter. False for another, or for scattered elements.
bool copy_nearest(const Call& call);

}  // namespace tp::cpu
