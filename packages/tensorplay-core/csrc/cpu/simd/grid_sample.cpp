// Sampling images at a grid of points, and its derivative. The corners around a block of points are
// worked out once and serve every channel.
#include <optional>

#include "cpu/planes.h"
#include "cpu/pool.h"
#include "cpu/simd/lines.h"
#include "cpu/simd/rows_as_lanes.h"

namespace tp::cpu::TP_ISA {
namespace {

constexpr int kBlock = 32, kMostCorners = 16;

// These two mirror _ops/grid_sampling.py.
enum class Mode { Linear, Nearest, Cubic };
enum class Padding { Zeros, Border, Reflection };

struct Sampling {
  const View &input, &grid;
  Mode mode;
  Padding padding;
  bool aligned, channels_last;
  int dims, taps, corners = 1;
  i64 batch, channels, pixels = 1, points = 1;

  Sampling(const Value* args, const View& result)
      : input(args[0].tensor()),
        grid(args[1].tensor()),
        mode(Mode(args[2].integer())),
        padding(Padding(args[3].integer())),
        aligned(args[4].flag()),
        dims(input.ndim - 2),
        taps(mode == Mode::Cubic    ? 4
             : mode == Mode::Linear ? 2
                                    : 1) {
    bool valid = (dims == 2 || (dims == 3 && taps < 4)) && grid.ndim == input.ndim &&
                 grid.shape[0] == input.shape[0] && grid.shape[dims + 1] == dims;
    for (int dim = 0; valid && dim < dims; ++dim) {
      pixels *= input.shape[2 + dim], points *= grid.shape[1 + dim], corners *= taps;
    }
    if (!valid || !pixels || result.numel != input.shape[0] * input.shape[1] * points) {
      fail(ErrorKind::Runtime, "a grid of shape ", grid.sizes(), " does not suit ", input.sizes());
    }
    batch = input.shape[0], channels = input.shape[1];
    // The better layout is worth a copy if most of the image is read.
    const i64 lanes = input.dtype == DType::Float64 ? kLanes<double> : kLanes<float>;
    const bool read_whole = corners > 1 && 2 * points * corners >= pixels;
    channels_last = read_whole ? channels >= lanes : has_channels_last(input);
  }

  // Whether an int holds every offset, and a float every index.
  bool fits() const {
    return pixels * (channels_last ? channels : 1) < i64(1) << 30 &&
           std::ranges::max(input.sizes().subspan(2)) <= 1 << 24;
  }
};

// Brings places within the image, and scales their slopes to match.
template <class T>
[[gnu::noinline]] void confine(T* __restrict places, T* __restrict slopes, const Sampling& how,
                               T size) {
  if (how.padding == Padding::Zeros) return;
  const T low = how.aligned ? 0 : -0.5, span = size - how.aligned;
  if (how.padding == Padding::Reflection && span > 0) {
    for (int p = 0; p < kBlock; ++p) {
      const T distance = std::abs(places[p] - low);
      const T phase = distance - std::floor(distance / (2 * span)) * (2 * span);
      slopes[p] = (places[p] < low) != (phase > span) ? -slopes[p] : slopes[p];
      places[p] = low + (phase > span ? 2 * span - phase : phase);
    }
  }
  for (int p = 0; p < kBlock; ++p) {
    const T place = places[p] > 0 ? places[p] : 0;
    slopes[p] = (place > 0) & (place < size - 1) ? slopes[p] : 0;
    places[p] = place < size - 1 ? place : size - 1;
  }
}

// Along one dim: each tap's index (-1 outside the image), its weight, and that weight's derivative.
template <class T>
struct AxisTaps {
  int index[4][kBlock];
  T weight[4][kBlock], slope[4][kBlock];

  [[gnu::noinline]] void find(const Sampling& how, const T* coordinates, int count, int extent) {
    const T size = extent, scale = (size - how.aligned) / 2, shift = how.aligned ? 0 : 0.5;
    T place[kBlock], rate[kBlock], below[kBlock];
    if (count == kBlock && how.dims == 2) {
      for (int p = 0; p < kBlock; ++p) place[p] = coordinates[2 * p];
    } else {
      for (int p = 0; p < kBlock; ++p) place[p] = p < count ? coordinates[p * how.dims] : 0;
    }
    for (int p = 0; p < kBlock; ++p) place[p] = (place[p] + 1) * scale - shift, rate[p] = scale;
    if (how.mode != Mode::Cubic) confine(place, rate, how, size);
    if (how.taps == 1) {
      for (int p = 0; p < kBlock; ++p) {
        below[p] = std::rint(place[p]), weight[0][p] = 1, slope[0][p] = 0;
      }
    } else {
      for (int p = 0; p < kBlock; ++p) below[p] = std::floor(place[p]), place[p] -= below[p];
    }
    if (how.taps == 2) {
      for (int p = 0; p < kBlock; ++p) {
        weight[0][p] = 1 - place[p], weight[1][p] = place[p];
        slope[0][p] = -rate[p], slope[1][p] = rate[p];
      }
    } else if (how.taps == 4) {
      for (int p = 0; p < kBlock; ++p) {
        // Keys' cubic with a sharpness of -3/4, from each side.
        const auto side = [&](int outer, int inner, T x, T dx) {
          weight[outer][p] = T(-0.75) * x * (1 - x) * (1 - x);
          weight[inner][p] = (T(1.25) * x - T(2.25)) * x * x + 1;
          slope[outer][p] = T(-0.75) * (1 - x) * (1 - 3 * x) * dx;
          slope[inner][p] = (T(3.75) * x - T(4.5)) * x * dx;
        };
        side(0, 1, place[p], rate[p]), side(3, 2, 1 - place[p], -rate[p]);
      }
    }
    for (int tap = 0; tap < how.taps; ++tap) {
      const T offset = tap - (how.taps == 4);
      for (int p = 0; p < kBlock; ++p) place[p] = below[p] + offset;
      if (how.mode == Mode::Cubic) confine(place, rate, how, size);
      for (int p = 0; p < kBlock; ++p) {
        index[tap][p] = (place[p] >= 0) & (place[p] < size) ? place[p] : -1;
      }
    }
  }
};

template <class T>
struct Corners {
  AxisTaps<T> axes[3];               // x, y and z, which is the reverse of the image's dims
  int offset[kMostCorners][kBlock];  // zero for a corner outside the image
  Lane<Bits<Vec<T>>> inside[kMostCorners][kBlock];  // a mask
  T weight[kMostCorners][kBlock];
  // For each vector of points: its corners are all inside, and lie in adjacent pairs.
  bool paired[kBlock / kLanes<T>];

  // The commonest cases, a whole block of an image, in one loop that stays in registers.
  template <int kTaps>
  [[gnu::noinline]] void find_in_image(const Sampling& how, const float* grid) {
    using V = Vec<float>;
    using I = Vec<int>;
    const int sizes[] = {int(how.input.shape[3]), int(how.input.shape[2])};
    const int across = how.channels_last ? how.channels : 1, down = across * sizes[0];
    const float aligned = how.aligned, shift = how.aligned ? 0 : 0.5;
    const bool clamps = how.padding == Padding::Border;
    for (int p = 0; p < kBlock; p += kLanes<float>) {
      const V a = load(grid + 2 * p), b = load(grid + 2 * p + kLanes<float>);
      const V coordinates[] = {every_other<0>(a, b), every_other<1>(a, b)};
      I masks[2][kTaps], starts[2];
      V weights[2][2];
#pragma GCC unroll 2
      for (int dim = 0; dim < 2; ++dim) {
        const float size = sizes[dim], scale = (size - aligned) / 2;
        const V wanted = (coordinates[dim] + 1) * scale - shift;
        // Without clamping, these bounds only keep a far place within an int.
        const V low = splat(clamps ? 0.0f : -2), high = splat(clamps ? size - 1 : size + 2);
        const I above = wanted > low, below = wanted < high;
        const V place = above ? (below ? wanted : high) : low;
        V whole;
        for (int lane = 0; lane < kLanes<float>; ++lane) {
          whole[lane] = kTaps == 1 ? std::rint(place[lane]) : std::floor(place[lane]);
        }
        const I start = __builtin_convertvector(whole, I);
        const V part = place - whole;
        starts[dim] = start;
        // A place that is not finite gives NaN, unless it is clamped.
        weights[dim][1] = clamps ? part : part + wanted * 0;
        weights[dim][0] = kTaps == 1 ? splat(1.0f) : 1 - weights[dim][1];
        const V rate = above & below ? splat(scale) : V{};
#pragma GCC unroll 2
        for (int tap = 0; tap < kTaps; ++tap) {
          masks[dim][tap] = (start >= -tap) & (start < sizes[dim] - tap);
          if (kTaps == 1) continue;
          store(axes[dim].weight[tap] + p, weights[dim][tap]);
          store(axes[dim].slope[tap] + p, tap ? rate : -rate);
        }
      }
      const I start = starts[0] * across + starts[1] * down;
#pragma GCC unroll 4
      for (int k = 0; k < kTaps * kTaps; ++k) {
        const int x = k % 2, y = k / 2;
        const I mask = masks[0][x] & masks[1][y];
        store(inside[k] + p, mask), store(offset[k] + p, (start + (x * across + y * down)) & mask);
        store(weight[k] + p, weights[0][x] * weights[1][y]);
      }
    }
  }

  void find_anywhere(const Sampling& how, const T* grid, int count) {
    for (int p = 0; p < kBlock; ++p) offset[0][p] = 0, inside[0][p] = -1, weight[0][p] = 1;
    int stride = how.channels_last ? how.channels : 1;
    for (int dim = 0, known = 1; dim < how.dims; ++dim, known *= how.taps) {
      const int size = how.input.shape[how.dims + 1 - dim];
      const AxisTaps<T>& axis = axes[dim];
      axes[dim].find(how, grid + dim, count, size);
      for (int tap = how.taps; tap--;) {
        for (int from = 0, to = tap * known; from < known; ++from, ++to) {
#pragma GCC ivdep
          for (int p = 0; p < kBlock; ++p) {
            const auto mask = inside[to][p] = axis.index[tap][p] < 0 ? 0 : inside[from][p];
            offset[to][p] = (offset[from][p] + axis.index[tap][p] * stride) & int(mask);
            weight[to][p] = weight[from][p] * axis.weight[tap][p];
          }
        }
      }
      stride *= size;
    }
  }

  [[gnu::noinline]] void find(const Sampling& how, const T* grid, int count) {
    const auto find_quickly = [&] {
      if constexpr (std::is_same_v<T, float>) {
        if (count < kBlock || how.dims > 2 || how.taps > 2 || how.padding == Padding::Reflection)
          return false;
        how.taps == 1 ? find_in_image<1>(how, grid) : find_in_image<2>(how, grid);
      }
      return std::is_same_v<T, float>;
    };
    if (!find_quickly()) find_anywhere(how, grid, count);
    for (int first = 0; how.taps > 1 && first < kBlock; first += kLanes<T>) {
      const auto both = load(inside[0] + first) & load(inside[how.corners - 1] + first);
      paired[first / kLanes<T>] = how.taps == 2 && !how.channels_last &&
                                  fold_lanes(both, [](auto a, auto b) { return a & b; });
    }
  }

  [[gnu::noinline]] void scatter(T* plane, const T* values, int corners, int count) const {
    for (int k = 0; k < corners; ++k) {
      T shares[kBlock];
      along_line<T>(count, [&](auto place) {
        const Vec<T> share = place.read(values) * load(weight[k] + place.at);
        store(shares + place.at, Vec<T>(Bits<Vec<T>>(share) & load(inside[k] + place.at)));
      });
#pragma GCC unroll 4
      for (int p = 0; p < count; ++p) {
        plane[offset[k][p]] += shares[p];
      }
    }
  }

  // A piece at a time, as filling a whole vector lane by lane is slower.
  TP_INLINE void copy_nearest(T* out, const T* plane, int count) const {
    using Word = Lane<Bits<Vec<T>>>;
    const Word* words = reinterpret_cast<const Word*>(plane);
    constexpr int kPiece = kPieceLanes<T>;
    int p = 0;
#pragma GCC unroll 4
    for (; p + kPiece <= count; p += kPiece) {
      const auto piece = load_widened<Word, kPiece>(inside[0] + p) &
                         [&]<size_t... kLane>(std::index_sequence<kLane...>) {
                           return Piece<Word>{words[offset[0][p + kLane]]...};
                         }(std::make_index_sequence<kPiece>());
      std::memcpy(out + p, &piece, sizeof piece);
    }
    for (; p < count; ++p) reinterpret_cast<Word*>(out)[p] = words[offset[0][p]] & inside[0][p];
  }

  // Calls `visit(corner, values)` with one channel's values at kLanes points.
  template <class Visit>
  TP_INLINE void gather(const T* plane, int corners, int first, const Visit& visit) const {
    if constexpr (std::is_same_v<T, float>) {
      if (paired[first / kLanes<T>]) {
        for (int k = 0; k < corners; k += 2) {
          const auto pairs = [&]<size_t... kPair>(const int* offsets,
                                                  std::index_sequence<kPair...>) {
            return Vec<T>(Vec<double>{load_widened<double, 1>(reinterpret_cast<const double*>(
                plane + offsets[kPair / 2 * 4 + kPair % 2]))[0]...});
          };
          constexpr auto kPairs = std::make_index_sequence<kLanes<double>>();
          const Vec<T> a = pairs(offset[k] + first, kPairs),
                       b = pairs(offset[k] + first + 2, kPairs);
          const Vec<T> even = interleave<0>(a, b), odd = interleave<1>(a, b);
          visit(k, interleave<0>(even, odd)), visit(k + 1, interleave<1>(even, odd));
        }
        return;
      }
    }
    for (int k = 0; k < corners; ++k) {
      const int* offsets = offset[k] + first;
      const Vec<T> values = [&]<size_t... kLane>(std::index_sequence<kLane...>) {
        return Vec<T>{plane[offsets[kLane]]...};
      }(std::make_index_sequence<kLanes<T>>());
      visit(k, Vec<T>(Bits<Vec<T>>(values) & load(inside[k] + first)));
    }
  }
};

template <class T>
[[gnu::noinline]] void sample_block(const Sampling& how, const Corners<T>& corners, T* out,
                                    const T* image, int count) {
  i64 channel = 0;
  for (; how.channels_last && channel + kLanes<T> <= how.channels; channel += kLanes<T>) {
    alignas(64) T lanes[kBlock * kLanes<T>];
    for (int p = 0; p < count; ++p) {
      Vec<T> sum{};
      for (int k = 0; k < how.corners; ++k) {
        const auto values = Bits<Vec<T>>(load(image + channel + corners.offset[k][p]));
        sum += Vec<T>(values & corners.inside[k][p]) * corners.weight[k][p];
      }
      store(lanes + p * kLanes<T>, sum);
    }
    lanes_to_rows(out + channel * how.points, lanes, how.points, count);
  }
  for (; channel < how.channels; ++channel) {
    const T* plane = image + channel * (how.channels_last ? 1 : how.pixels);
    if (how.taps == 1) {
      corners.copy_nearest(out + channel * how.points, plane, count);
      continue;
    }
    along_line<T>(count, [&](auto place) {
      Vec<T> sum{};
      corners.gather(plane, how.corners, place.at, [&](int k, Vec<T> values) {
        sum += values * load(corners.weight[k] + place.at);
      });
      place.write(out + channel * how.points, sum);
    });
  }
}

// Adds to `grad_image` and fills `grad_grid`. Either may be null.
template <class T>
[[gnu::noinline]] void differentiate_block(const Sampling& how, const Corners<T>& corners,
                                           T* grad_image, T* grad_grid, const T* grad,
                                           const T* image, int count) {
  if (grad_grid && how.taps == 1)
    std::fill_n(std::exchange(grad_grid, nullptr), count * how.dims, T(0));
  // The gradient of each corner's weight.
  T pulls[kMostCorners][kBlock];
  std::memset(pulls, 0, how.corners * sizeof pulls[0]);
  i64 channel = 0;
  for (; how.channels_last && channel + kLanes<T> <= how.channels; channel += kLanes<T>) {
    alignas(64) T lanes[kBlock * kLanes<T>];
    rows_to_lanes(lanes, grad + channel * how.points, how.points, count);
    for (int p = 0; p < count; ++p) {
      const Vec<T> incoming = load(lanes + p * kLanes<T>);
      for (int k = 0; k < how.corners; ++k) {
        if (!corners.inside[k][p]) continue;
        const i64 at = channel + corners.offset[k][p];
        if (grad_image)
          store(grad_image + at, load(grad_image + at) + incoming * corners.weight[k][p]);
        if (grad_grid) pulls[k][p] += sum_lanes(incoming * load(image + at));
      }
    }
  }
  for (; channel < how.channels; ++channel) {
    const i64 plane = channel * (how.channels_last ? 1 : how.pixels);
    const T* incoming = grad + channel * how.points;
    if (grad_image) corners.scatter(grad_image + plane, incoming, how.corners, count);
    along_line<T>(grad_grid ? count : 0, [&](auto place) {
      const Vec<T> factor = place.read(incoming);
      corners.gather(image + plane, how.corners, place.at, [&](int k, Vec<T> values) {
        store(pulls[k] + place.at, load(pulls[k] + place.at) + factor * values);
      });
    });
  }
  for (int dim = 0; grad_grid && dim < how.dims; ++dim) {
    for (int first = 0; first < count; first += kLanes<T>) {
      Vec<T> sum{};
      for (int k = 0; k < how.corners; ++k) {
        Vec<T> term = load(pulls[k] + first);
        for (int other = 0; other < how.dims; ++other) {
          const AxisTaps<T>& axis = corners.axes[other];
          const int tap = k >> other * (how.taps / 2) & (how.taps - 1);
          term *= load((other == dim ? axis.slope : axis.weight)[tap] + first);
        }
        sum += term;
      }
      for (int lane = 0; lane < std::min(kLanes<T>, count - first); ++lane) {
        grad_grid[(first + lane) * how.dims + dim] = sum[lane];
      }
    }
  }
}

}  // namespace

TP_KERNEL(_grid_sample) {
  const Sampling how(call.args, call.out());
  if (!how.fits()) return false;
  with_arithmetic_type(how.input.dtype, [&]<class T> {
    const Planes<T> input(how.input, how.channels_last), grid(how.grid, false);
    const Planes<T> out(call.out(), false, Dense<T>::Use::Write);
    const i64 blocks = (how.points + kBlock - 1) / kBlock;
    parallel_for(how.batch * blocks, 256 / (how.channels + 4) + 1, [&](i64 begin, i64 end) {
      Corners<T> corners;
      for (i64 block = begin; block < end; ++block) {
        const i64 sample = block / blocks, first = block % blocks * kBlock;
        const int count = std::min<i64>(kBlock, how.points - first);
        corners.find(how, grid.data() + (sample * how.points + first) * how.dims, count);
        sample_block(how, corners, out.data() + sample * how.channels * how.points + first,
                     input.data() + sample * how.channels * how.pixels, count);
      }
    });
    out.write_back();
  });
  return true;
}

TP_KERNEL(_grid_sample_backward) {
  const Sampling how(call.args + 1, call[0].tensor());
  if (!how.fits()) return false;
  with_arithmetic_type(how.input.dtype, [&]<class T> {
    constexpr auto kWrite = Dense<T>::Use::Write;
    const Planes<T> grad(call[0].tensor(), false), grid(how.grid, false);
    std::optional<Planes<T>> input, grad_input, grad_grid;
    if (!call.outs[0].is_none()) grad_input.emplace(call.out(0), how.channels_last, kWrite);
    if (!call.outs[1].is_none()) grad_grid.emplace(call.out(1), false, kWrite);
    if (grad_grid && how.taps > 1) input.emplace(how.input, how.channels_last);
    const i64 size = how.channels * how.pixels;
    // A sample to a thread, as its points may share pixels.
    parallel_for(how.batch, 8192 / (how.channels * how.points + 1) + 1, [&](i64 begin, i64 end) {
      Corners<T> corners;
      for (i64 sample = begin; sample < end; ++sample) {
        T* grad_image = grad_input ? grad_input->data() + sample * size : nullptr;
        if (grad_image) std::fill_n(grad_image, size, T(0));
        for (i64 first = 0; first < how.points; first += kBlock) {
          const int count = std::min<i64>(kBlock, how.points - first);
          const i64 at = (sample * how.points + first) * how.dims;
          corners.find(how, grid.data() + at, count);
          differentiate_block(how, corners, grad_image,
                              grad_grid ? grad_grid->data() + at : nullptr,
                              grad.data() + sample * how.channels * how.points + first,
                              input ? input->data() + sample * size : nullptr, count);
        }
      }
    });
    if (grad_input) grad_input->write_back();
    if (grad_grid) grad_grid->write_back();
  });
  return true;
}

}  // namespace tp::cpu::TP_ISA
