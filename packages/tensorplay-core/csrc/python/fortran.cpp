// Runs a LAPACK or BLAS routine on each matrix of a batch, which a Python loop would do too slowly.
#include <array>
#include <climits>

#include "engine/state.h"
#include "python/bindings.h"

namespace tp {
namespace {

constexpr size_t kMaxArguments = 16;
using Addresses = std::array<char*, kMaxArguments>;

// Fortran takes every argument by address, so routines differ only in how many they take.
template <size_t Count = 1>
void invoke(void* routine, const Addresses& addresses, size_t count) {
  if constexpr (Count < kMaxArguments) {
    if (count > Count) return invoke<Count + 1>(routine, addresses, count);
  }
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    reinterpret_cast<void (*)(std::tuple_element_t<Index, Addresses>...)>(routine)(
        addresses[Index]...);
  }(std::make_index_sequence<Count>{});
}

}  // namespace

// The arguments are a capsule, the number of calls, and a (value, step) pair for each parameter.
// A value is an int, a letter, or a tensor that advances by `step` elements after each call.
Ref<> call_fortran(PyObject*, Argv args, Py_ssize_t count) {
  expect_arguments("call_fortran", count, 4, 2 + 2 * kMaxArguments);
  void* routine = PyCapsule_GetPointer(args[0], PyCapsule_GetName(args[0]));
  if (!routine) throw PythonError();
  const i64 calls = to_integer(args[1]);
  const size_t parameters = count / 2 - 1;
  Addresses addresses{};
  std::array<i64, kMaxArguments> steps{};
  std::array<int, kMaxArguments> constants{};
  SmallVector<Ref<Storage>, kMaxArguments> storages;
  for (size_t i = 0; i < parameters; ++i) {
    PyObject* value = args[2 + 2 * i];
    addresses[i] = reinterpret_cast<char*>(&constants[i]);
    if (Tensor* tensor = as<Tensor>(value)) {
      if (!tensor->numel) continue;
      addresses[i] = tensor->view().data;
      steps[i] = to_integer(args[3 + 2 * i]) * size_of(tensor->dtype);
      storages.push_back(tensor->storage);
    } else if (PyUnicode_Check(value)) {
      to_text(value).copy(addresses[i], 1);
    } else {
      const i64 number = to_integer(value);
      if (number > INT_MAX) {
        fail(ErrorKind::Runtime, "LAPACK takes sizes up to ", INT_MAX, ", but this needs ", number);
      }
      constants[i] = int(number);
    }
  }
  for (const Ref<Storage>& storage : storages) ++storage->kernels_running;
  PyThreadState* thread = PyEval_SaveThread();
  for (i64 call = 0; call < calls; ++call) {
    invoke(routine, addresses, parameters);
    for (size_t i = 0; i < parameters; ++i) addresses[i] += steps[i];
  }
  may_take_gil([&] { return PyEval_RestoreThread(thread), true; });
  for (const Ref<Storage>& storage : storages) --storage->kernels_running;
  return none();
}

}  // namespace tp
