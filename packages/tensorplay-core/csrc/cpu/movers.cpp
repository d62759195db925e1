#include "cpu/movers.h"

namespace tp::cpu {
namespace {

struct Assign {
  template <class T>
  static T apply(T, T value) {
    return value;
  }
};
struct Sum {
  template <class T>
  static T apply(T held, T value) {
    return T(held + value);
  }
};
struct Product {
  template <class T>
  static T apply(T held, T value) {
    return T(held * value);
  }
};
struct Maximum {
  template <class T>
  static T apply(T held, T value) {
    return value != value ? value : value > held ? value : held;
  }
};
struct Minimum {
  template <class T>
  static T apply(T held, T value) {
    return value != value ? value : value < held ? value : held;
  }
};

template <class Op>
struct InFloat {
  template <class T>
  static T apply(T held, T value) {
    return T(Op::apply(float(held), float(value)));
  }
};

template <class T, class Op>
void run(char* to, i64 to_step, const char* from, i64 from_step, i64 count) {
  T* target = reinterpret_cast<T*>(to);
  const T* source = reinterpret_cast<const T*>(from);
  if (to_step == 1 && from_step == 1) {
    if constexpr (std::is_same_v<Op, Assign>) {
      std::memmove(to, from, count * sizeof(T));
      return;
    } else if constexpr (std::is_floating_point_v<T>) {
      for (i64 i = 0; i < count; ++i) target[i] = Op::apply(target[i], source[i]);
      return;
    }
  }
  for (; count--; target += to_step, source += from_step) *target = Op::apply(*target, *source);
}

template <class T, class Op>
void spread(char* to, const i64* offsets, const char* from, i64 from_step, i64 count) {
  for (i64 i = 0; i < count; ++i) {
    T& target = reinterpret_cast<T*>(to)[offsets[i]];
    target = Op::apply(target, reinterpret_cast<const T*>(from)[i * from_step]);
  }
}

template <class T, class Op>
constexpr Mover kMover{run<T, Op>, spread<T, Op>};

template <class Op>
Mover combiner_for(DType dtype) {
  constexpr bool kOrders = std::is_same_v<Op, Maximum> || std::is_same_v<Op, Minimum>;
  return with_type(dtype, [&]<class T>() -> Mover {
    if constexpr (is_float8(dtype_of<T>) || (kIsComplex<T> && kOrders)) {
      fail(ErrorKind::Unsupported, "does not support dtype ", dtype);
    } else if constexpr (kIsSmallFloat<T>) {
      return kMover<T, InFloat<Op>>;
    } else if constexpr (std::is_same_v<T, bool>) {
      constexpr bool kAny = std::is_same_v<Op, Sum> || std::is_same_v<Op, Maximum>;
      return kMover<uint8_t, std::conditional_t<kAny, Maximum, Minimum>>;
    } else if constexpr (std::is_integral_v<T> && !kOrders) {
      return kMover<std::make_unsigned_t<T>, Op>;
    } else {
      return kMover<T, Op>;
    }
  });
}

}  // namespace

Mover mover_for(std::string_view reduce, DType dtype) {
  if (reduce == "assign") {
    Mover mover{};
    with_size(size_of(dtype), [&]<class T>() { mover = kMover<T, Assign>; });
    return mover;
  }
  if (reduce == "sum") return combiner_for<Sum>(dtype);
  if (reduce == "prod") return combiner_for<Product>(dtype);
  if (reduce == "amax") return combiner_for<Maximum>(dtype);
  if (reduce == "amin") return combiner_for<Minimum>(dtype);
  fail(ErrorKind::Runtime, "reduce must be assign, sum, prod, amax or amin, but got '", reduce,
       "'");
}

void fail_out_of_bounds(ErrorKind kind, i64 index, int dim, i64 size) {
  fail(kind, "index ", index, " is out of bounds for dimension ", dim, " with size ", size);
}

}  // namespace tp::cpu
