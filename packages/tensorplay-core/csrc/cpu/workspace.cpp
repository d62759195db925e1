#include "cpu/workspace.h"

#include <unistd.h>

#include <cstdlib>

namespace tp::cpu {
namespace {

constexpr size_t kArenaBytes = 1 << 20, kAlignment = 64;

struct Arena {
  char* data = static_cast<char*>(std::aligned_alloc(kAlignment, kArenaBytes));
  size_t used = 0;
  ~Arena() { std::free(data); }
};

}  // namespace

Workspace::Workspace(size_t bytes) {
  static thread_local Arena arena;
  used_ = &arena.used, used_before_ = arena.used;
  if (arena.data && bytes <= kArenaBytes - used_before_) {
    data_ = arena.data + used_before_;
    *used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  } else {
    overflow_ = Buffer<char>(bytes);
    data_ = overflow_.data();
  }
}

size_t core_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes > 0) return bytes;
#endif
  return 512 << 10;
}

}  // namespace tp::cpu
