// Between images and the columns that list what a sliding window sees.
#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/registry.h"

namespace tp::cpu {
namespace {

struct Axis {
  i64 size = 1, taps = 1, count = 1, stride = 1, padding = 0, dilation = 1;

  i64 place(i64 window, i64 tap) const { return window * stride - padding + tap * dilation; }
  // The first window in which the tap is at or past `limit`.
  i64 first_reaching(i64 limit, i64 tap) const {
    return std::clamp<i64>((limit - place(0, tap) + stride - 1) / stride, 0, count);
  }
};

template <class T, bool kFold>
void move_plane(T* image, T* columns, const Axis& down, const Axis& across) {
  if (kFold) std::fill_n(image, down.size * across.size, 0);
  for (i64 tap = 0; tap < down.taps * across.taps; ++tap) {
    const i64 tap_y = tap / across.taps, tap_x = tap % across.taps, step = across.stride;
    const i64 left = across.first_reaching(0, tap_x);
    const i64 length = across.first_reaching(across.size, tap_x) - left;
    if (!kFold && (length < across.count || down.first_reaching(0, tap_y) ||
                   down.first_reaching(down.size, tap_y) < down.count)) {
      std::fill_n(columns, down.count * across.count, 0);
    }
    for (i64 row = 0; row < down.count; ++row, columns += across.count) {
      const i64 y = down.place(row, tap_y);
      if (y < 0 || y >= down.size || !length) continue;
      T* __restrict pixels = image + y * across.size + across.place(left, tap_x);
      T* __restrict line = columns + left;
      const auto move = [&](i64 spacing) {
        for (i64 x = 0; x < length; ++x) {
          kFold ? pixels[x * spacing] += line[x] : line[x] = pixels[x * spacing];
        }
      };
      step == 1 ? move(1) : move(step);
    }
  }
}

// The settings are the kernel's size, the number of windows, the stride, padding and dilation.
template <bool kFold>
bool move_patches(const View& images, const View& columns, const Value* settings) {
  if (images.ndim != 4 || !is_floating(images.dtype)) return false;
  Axis axes[2];
  double numel = double(images.shape[0]) * images.shape[1];
  for (int i = 0; i < 2; ++i) {
    const auto setting = [&](int which, i64 least) {
      const Ints values = settings[which].ints();
      if (values.size() != 2 || values[i] < least || values[i] > INT32_MAX) {
        fail(ErrorKind::Runtime, "expected two sizes from ", least, " to 2^31 - 1, got ", values);
      }
      return values[i];
    };
    axes[i] = {images.shape[2 + i], setting(0, 1), setting(1, 0),
               setting(2, 1),       setting(3, 0), setting(4, 1)};
    numel *= double(axes[i].taps) * axes[i].count;
  }
  if (numel != columns.numel) {
    fail(ErrorKind::Runtime, "shape ", columns.sizes(), " does not hold the windows of ",
         images.sizes());
  }
  return with_type_among<float, double>(arithmetic_dtype(images.dtype), [&]<class T> {
    using Use = typename Dense<T>::Use;
    const Dense<T> from(kFold ? columns : images), to(kFold ? images : columns, Use::Write);
    const i64 planes = images.shape[0] * images.shape[1];
    const i64 area = images.numel / planes, listed = columns.numel / planes;
    parallel_for(planes, 16384 / (area + listed) + 1, [&](i64 begin, i64 end) {
      for (i64 plane = begin; plane < end; ++plane) {
        move_plane<T, kFold>((kFold ? to : from).data() + plane * area,
                             (kFold ? from : to).data() + plane * listed, axes[0], axes[1]);
      }
    });
    to.write_back();
  });
}

}  // namespace

TP_KERNEL(_to_patches) { return move_patches<false>(call[0].tensor(), call.out(), &call[1]); }

TP_KERNEL(_from_patches) { return move_patches<true>(call.out(), call[0].tensor(), &call[2]); }

}  // namespace tp::cpu
