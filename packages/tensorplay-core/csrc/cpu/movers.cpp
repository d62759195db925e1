#include "cpu/movers.h"

#include "cpu/pool.h"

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
[[gnu::noinline]] void run(char* to, i64 to_step, const char* from, i64 from_step, i64 count) {
  T* target = reinterpret_cast<T*>(to);
  const T* source = reinterpret_cast<const T*>(from);
  if (to_step == 1 && from_step == 1) {
    if constexpr (std::is_same_v<Op, Assign>) {
      std::memmove(to, from, count * sizeof(T));
      return;
    } else if constexpr (std::is_floating_point_v<T> || std::is_same_v<T, BrainHalf>) {
      for (i64 i = 0; i < count; ++i) target[i] = Op::apply(target[i], source[i]);
      return;
    }
  }
#pragma GCC unroll 4
  for (; count > 0; --count, target += to_step, source += from_step) {
    *target = Op::apply(*target, *source);
  }
}

// Only common dtypes get a second loop, for the usual layout.
template <class T, class Op>
void scatter(const IndexedWalk& walk, char* to, const i64* indices, const char* from, Axis axis) {
  constexpr bool kCommon =
      sizeof(T) >= 4 && (std::is_same_v<Op, Sum> || std::is_same_v<Op, Assign>);
  const i64 to_step = walk.step(0), index_step = walk.step(1), from_step = walk.step(2);
  const bool usual = kCommon && to_step == 0 && index_step == 1 && from_step == 1;
  const auto scatter_run = [=](i64, i64 length, auto at) {
    T* target = reinterpret_cast<T*>(to) + at[0];
    const i64* index = indices + at[1];
    const T* source = reinterpret_cast<const T*>(from) + at[2];
    const auto put = [](T& held, T value) { held = Op::apply(held, value); };
    if (usual) {
#pragma GCC unroll 4
      for (i64 i = 0; i < length; ++i) put(target[axis.offset(index[i])], source[i]);
    } else if (index_step == 0) {
      run<T, Op>(reinterpret_cast<char*>(target + axis.offset(*index)), to_step,
                 reinterpret_cast<const char*>(source), from_step, length);
    } else {
      for (; length--; target += to_step, index += index_step, source += from_step) {
        put(target[axis.offset(*index)], *source);
      }
    }
  };
  constexpr i64 kBetweenChecks = 1 << 22;
  for (i64 begin = 0; begin < walk.count(); begin += kBetweenChecks) {
    if (begin) check_interrupt();
    walk.runs(begin, begin + std::min(kBetweenChecks, walk.count() - begin), scatter_run);
  }
}

template <class T>
[[gnu::noinline]] void gather(const IndexedWalk& walk, i64 begin, i64 end, T* to, const T* from,
                              const i64* indices, Axis axis) {
  const i64 from_step = walk.step(0), index_step = walk.step(1);
  if (from_step == 0 && index_step == 1) {
    return walk.runs(begin, end, [=](i64 position, i64 length, auto at) {
      const T* source = from + at[0];
      const i64* index = indices + at[1];
      T* target = to + position;
#pragma GCC unroll 4
      for (i64 i = 0; i < length; ++i) target[i] = source[axis.offset(index[i])];
    });
  }
  walk.runs(begin, end, [=](i64 position, i64 length, auto at) {
    const T* source = from + at[0];
    const i64* index = indices + at[1];
    if (index_step == 0 && from_step == 1) {
      std::memcpy(to + position, source + axis.offset(*index), length * sizeof(T));
      return;
    }
    for (T* target = to + position; length--; source += from_step, index += index_step) {
      *target++ = source[axis.offset(*index)];
    }
  });
}

template <class T, class Op>
constexpr Mover kMover{run<T, Op>, scatter<T, Op>};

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

void gather_elements(const IndexedWalk& walk, char* to, const View& from, const i64* indices,
                     Axis axis) {
  parallel_for(walk.count(), 8192, [&](i64 begin, i64 end) {
    with_size(size_of(from.dtype), [&]<class T>() {
      gather(walk, begin, end, reinterpret_cast<T*>(to), from.as<T>(), indices, axis);
    });
  });
}

void Axis::check(const View& index) const {
  if (!index.numel) return;
  Walk<1> walk;
  for (int i = 0; i < index.ndim; ++i) {
    if (index.strides[i]) walk.add(index.shape[i], {index.strides[i]});
  }
  parallel_for(walk.count(), 32768, [&](i64 begin, i64 end) {
    walk.runs(begin, end, [&](i64, i64 length, auto at) {
      const i64 *from = index.as<i64>() + at[0], step = walk.step(0), last = size - 1;
      const i64 screened = step == 1 ? length : 0;
      i64 signs = screened ? 0 : -1;
#pragma GCC unroll 4
      for (i64 i = 0; i < screened; ++i) signs |= from[i] | (last - from[i]);
      for (i64 i = 0; signs < 0 && i < length; ++i) offset(from[i * step]);
    });
  });
}

void Axis::reject(i64 index, i64 size, int dim, ErrorKind error) {
  fail(error, "index ", index, " is out of bounds for dimension ", dim, " with size ", size);
}

}  // namespace tp::cpu
