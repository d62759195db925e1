#include "cpu/copy.h"

namespace tp::cpu {

void copy_view(const View& to, const View& from) {
  with_type(to.dtype, [&]<class To>() {
    with_type(from.dtype, [&]<class From>() {
      for (i64 i = 0; i < to.numel; ++i) {
        i64 rest = i, target = 0, source = 0;
        for (int dim = to.ndim - 1, other = from.ndim - 1; dim >= 0; --dim, --other) {
          const i64 position = rest % to.shape[dim];
          rest /= to.shape[dim];
          target += position * to.strides[dim];
          if (other >= 0 && from.shape[other] != 1) source += position * from.strides[other];
        }
        to.as<To>()[target] = convert<To>(from.as<From>()[source]);
      }
    });
  });
}

}  // namespace tp::cpu
