// What several families share.
#pragma once

#include "engine/execute.h"

namespace tp {

// Whether a kernel may write its result straight into the plan's destination. If an argument shares
// memory with it in a way that cannot be told apart cheaply, the result goes through a copy.
// `elementwise` kernels read each element before they write it, so may take it as an argument.
bool can_write_directly(Plan& plan, Ints shape, DType dtype, bool elementwise);

// Calls the op's Python rule with the arguments.
Ref<> call_rule(const Plan& plan);

}  // namespace tp
