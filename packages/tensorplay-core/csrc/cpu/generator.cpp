#include "cpu/generator.h"

#include <pthread.h>

#include <mutex>

namespace tp::cpu {
namespace {

// A forked child lacks the thread that may have held the lock, so it starts with a new one.
std::mutex* state_lock =
    (pthread_atfork(nullptr, nullptr, [] { state_lock = new std::mutex; }), new std::mutex);

GeneratorState& state_in(const Value& tensor) {
  const View& view = tensor.tensor();
  if (view.dtype != DType::UInt8 || !view.contiguous || view.numel != sizeof(GeneratorState)) {
    fail(ErrorKind::Runtime, "a generator's state must be ", sizeof(GeneratorState),
         " contiguous uint8 elements, but got ", view.dtype, " of shape ", view.sizes());
  }
  return *view.as<GeneratorState>();
}

}  // namespace

LockedState::LockedState(const Value& tensor) : state(state_in(tensor)) {
  std::unique_lock lock(*state_lock);
  const i64 left = state.left, next = state.next, seeded = state.seeded;
  if (!seeded || left < 1 || left > kTwisterWords || next < 0 || next > kTwisterWords + 1 - left) {
    fail(ErrorKind::Runtime, "the generator's state is invalid: seeded is ", seeded, ", left is ",
         left, " and next is ", next);
  }
  next_ = int(next), remaining_ = int(left - 1);
  lock.release();
}

LockedState::~LockedState() { state_lock->unlock(); }

InMemoryOrder::InMemoryOrder(const View& source, const View& model) : view(source) {
  if (model.contiguous && same_shape(source, model)) return;
  require_fit(source.ndim <= model.ndim);
  i64 keys[kMaxDims];
  for (int dim = 0; dim < model.ndim; ++dim) {
    int place = dim;
    for (; place && keys[place - 1] < model.strides[dim]; --place) {
      keys[place] = keys[place - 1];
      shape_[place] = shape_[place - 1], strides_[place] = strides_[place - 1];
    }
    keys[place] = model.strides[dim];
    shape_[place] = model.shape[dim],
    strides_[place] = broadcast_stride(source, model.sizes(), dim);
  }
  view = {source.data, shape_, strides_, model.numel, model.ndim, source.dtype, true};
  for (i64 dim = view.ndim, stride = 1; dim--; stride *= shape_[dim]) {
    view.contiguous &= shape_[dim] == 1 || strides_[dim] == stride;
  }
}

void require_floating(DType dtype) {
  if (!is_floating(dtype) || is_float8(dtype)) {
    fail(ErrorKind::Unsupported, "does not support dtype ", dtype);
  }
}

TP_KERNEL(_seed) {
  GeneratorState& state = state_in(call[0]);
  const uint64_t seed = call[1].number().as<uint64_t>();
  const std::lock_guard lock(*state_lock);
  std::memset(&state, 0, sizeof state);
  state.seed = seed, state.left = 1, state.seeded = 1;
  for (uint32_t i = 0, word = uint32_t(seed); i < kTwisterWords; ++i) {
    state.words[i] = word;
    word = 1812433253 * (word ^ word >> 30) + i + 1;
  }
  return true;
}

}  // namespace tp::cpu
