// Errors for code that may run without the GIL. The dispatcher puts the op's name in front.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "kernel/dtype.h"

namespace tp {

// Each becomes the Python exception of that name.
enum class ErrorKind { Runtime, Type, Value, Index, Unsupported, OutOfMemory };

struct Error {
  ErrorKind kind;
  std::string message;
};

using Ints = std::span<const i64>;

void describe(std::string& text, std::string_view part);
void describe(std::string& text, double part);
void describe(std::string& text, DType part);
void describe(std::string& text, Ints part);
template <std::integral T>
void describe(std::string& text, T part) {
  text += std::to_string(part);
}

// fail(ErrorKind::Index, "index ", i, " is out of bounds for shape ", shape);
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Parts&... parts) {
  std::string text;
  (describe(text, parts), ...);
  throw Error{kind, std::move(text)};
}

}  // namespace tp
