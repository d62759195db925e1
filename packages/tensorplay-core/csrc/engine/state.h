// What each thread has switched on: grad mode, autocast, handlers and so on.
#pragma once

#include "engine/object.h"

namespace tp {

// Mirrored by tensorplay._state.
enum Switch : unsigned {
  kNoGrad = 1,
  kInference = 2,
  kAutocast = 4,
  kNoOverrides = 8,
  kNoSubclassOverrides = 16,  // modes still apply
};

// Objects that Python installs for the length of a `with` block; null when there is none.
enum Setting {
  kHandler,           // the innermost thread-local handler; it names the next as `outer`
  kOverrideMode,      // a pair: the innermost function override mode, and the outer pair
  kDefaultDevice,     // where factories allocate
  kSavedTensorHooks,  // a (pack, unpack) pair
  kNodeObserver,      // called with each new graph node
  kSettingCount,
};

struct ThreadState {
  unsigned switches;
  PyObject* settings[kSettingCount];
};

extern constinit thread_local ThreadState thread_state;

inline bool grad_enabled() { return !(thread_state.switches & kNoGrad); }

class SwitchScope {
 public:
  explicit SwitchScope(unsigned on, unsigned off = 0) : previous_(thread_state.switches) {
    thread_state.switches = (previous_ | on) & ~off;
  }
  ~SwitchScope() { thread_state.switches = previous_; }

 private:
  unsigned previous_;
};

// Returns the previous value.
inline Ref<> exchange_setting(Setting which, Ref<> value) {
  if (value.get() == Py_None) value = nullptr;
  return Ref<>::steal(std::exchange(thread_state.settings[which], value.release()));
}

class SettingScope {
 public:
  SettingScope(Setting which, Ref<> value)
      : which_(which), previous_(exchange_setting(which, std::move(value))) {}
  ~SettingScope() { exchange_setting(which_, std::move(previous_)); }

 private:
  Setting which_;
  Ref<> previous_;
};

// For rules, kernels and decompositions: the layers above the kernel have seen the op already.
struct BelowDispatch {
  SwitchScope switches{kNoGrad | kNoOverrides, kAutocast};
  SettingScope handler{kHandler, nullptr};
};

}  // namespace tp
