#include "kernel/error.h"

#include <cstdio>

namespace tp {

void describe(std::string& text, std::string_view part) { text += part; }

void describe(std::string& text, double part) {
  char digits[32];
  std::snprintf(digits, sizeof digits, "%g", part);
  text += digits;
}

void describe(std::string& text, DType part) { text += name_of(part); }

void describe(std::string& text, Ints part) {
  text += '(';
  for (size_t i = 0; i < part.size(); ++i) text += (i ? ", " : "") + std::to_string(part[i]);
  text += part.size() == 1 ? ",)" : ")";
}

}  // namespace tp
