// What a native kernel receives. Nothing here refers to Python, so kernels can run without the GIL.
#pragma once

#include <cstring>

#include "kernel/dtype.h"
#include "kernel/error.h"

namespace tp {

inline constexpr int kMaxDims = 64;

// A tensor's memory. Strides count elements and are never negative.
struct View {
  char* data;
  const i64* shape;
  const i64* strides;
  i64 numel;
  int ndim;
  DType dtype;
  bool contiguous;

  Ints sizes() const { return {shape, size_t(ndim)}; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

// A Python number. `dtype` is Bool, Int64, UInt64 (only past the range of Int64), Float64 or
// Complex128, and the object's address points at an element of that type.
struct Number {
  union {
    bool flag;
    i64 integer;
    double parts[2];
  };
  DType dtype;

  template <class T>
  T as() const {
    switch (dtype) {
      case DType::Bool: return convert<T>(flag);
      case DType::Int64: return convert<T>(integer);
      case DType::UInt64: return convert<T>(uint64_t(integer));
      case DType::Float64: return convert<T>(parts[0]);
      default: return convert<T>(std::complex<double>(parts[0], parts[1]));
    }
  }
};

template <class T>
struct List {
  const T* items;
  size_t count;
};

// One argument. The accessors throw if it is of another kind.
struct Value {
  enum class Kind : uint8_t { None, Tensor, Number, Ints, Tensors, Text, DType, Other };

  union {
    View view;
    Number scalar;
    List<i64> int_list;
    List<View> view_list;
    List<char> characters;
    DType type;
  };
  Kind kind;

  bool is_none() const { return kind == Kind::None; }
  bool is_tensor() const { return kind == Kind::Tensor; }
  bool is_number() const { return kind == Kind::Number; }

  const View& tensor() const { return expect(Kind::Tensor).view; }
  const Number& number() const { return expect(Kind::Number).scalar; }
  i64 integer() const { return number().as<i64>(); }
  double real() const { return number().as<double>(); }
  bool flag() const { return number().as<bool>(); }
  DType dtype() const { return expect(Kind::DType).type; }
  Ints ints() const { return {expect(Kind::Ints).int_list.items, int_list.count}; }
  std::string_view text() const { return {expect(Kind::Text).characters.items, characters.count}; }
  std::span<const View> tensors() const {
    return {expect(Kind::Tensors).view_list.items, view_list.count};
  }

  // A tensor, or a number seen as a tensor with no dimensions.
  View operand() const {
    if (is_tensor()) return view;
    char* data = reinterpret_cast<char*>(const_cast<Number*>(&number()));
    return {data, nullptr, nullptr, 1, 0, scalar.dtype, true};
  }

 private:
  const Value& expect(Kind wanted) const {
    if (kind != wanted) fail(ErrorKind::Type, "the kernel was given an argument of the wrong kind");
    return *this;
  }
};

struct Call {
  const Value* outs;  // allocated by the op's shape rule; None for one that is not wanted
  const Value* args;  // the op's parameters, in order
  int out_count;
  int arg_count;
  DType compute;  // the promoted dtype of the operands; otherwise the first tensor's

  const View& out(int index = 0) const { return outs[index].tensor(); }
  const Value& operator[](int index) const { return args[index]; }
};

// Fills the outputs. Returns false to decline, before it has written anything.
using KernelFunction = bool (*)(const Call&);

}  // namespace tp
