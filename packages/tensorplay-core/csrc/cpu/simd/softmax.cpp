// softmax, log_softmax and their derivatives, along any dim.
#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/simd/lines.h"
#include "cpu/simd/matrix.h"

namespace tp::cpu::TP_ISA {
namespace {

enum class Form { Plain, Log, PlainBackward, LogBackward };

// `in` is the input, or for a derivative the gradient; `result` is then the forward result.
template <class T>
struct Operands {
  T* out;
  const T *in, *result;

  Operands operator+(i64 offset) const { return {out + offset, in + offset, result + offset}; }
};

constexpr i64 kBand = 512;  // the most columns taken side by side
constexpr i64 kShortRow = 24;

template <class T>
[[gnu::noinline]] void along_rows(Form form, Operands<T> rows, i64 count, i64 length) {
  for (; count--; rows = rows + length) {
    T* out = rows.out;
    const T *in = rows.in, *result = rows.result;
    if (form == Form::Plain) {
      const T peak = max_of_line(in, length);
      const T scale = 1 / sum_line<T, 1>(length, [&](auto place) {
                        // Asked for now, the next row arrives while the exponentials are computed.
                        __builtin_prefetch(in + length + place.at);
                        const Vec<T> weight = exp(place.read(in, -kInfinity<T>) - peak);
                        return place.write(out, weight), weight;
                      });
      along_line<T>(length, [&](auto place) { place.write(out, place.read(out) * scale); });
    } else if (form == Form::Log) {
      const T peak = max_of_line(in, length);
      const T shift = std::log(sum_line<T, 1>(length, [&](auto place) {
        __builtin_prefetch(in + length + place.at), __builtin_prefetch(out + place.at, 1);
        return exp_weight(place.read(in, -kInfinity<T>) - peak);
      }));
      along_line<T>(length, [&](auto place) { place.write(out, place.read(in) - peak - shift); });
    } else if (form == Form::PlainBackward) {
      const T total =
          sum_line<T>(length, [&](auto place) { return place.read(in) * place.read(result); });
      along_line<T>(length, [&](auto place) {
        place.write(out, (place.read(in) - total) * place.read(result));
      });
    } else {
      const T total = sum_line<T>(length, [&](auto place) { return place.read(in); });
      along_line<T>(length, [&](auto place) {
        place.write(out, place.read(in) - exp(place.read(result)) * total);
      });
    }
  }
}

// Each lane follows a column of its own, so nothing is summed across lanes.
template <class T>
[[gnu::noinline]] void along_columns(Form form, Operands<T> band, i64 width, i64 length,
                                     i64 stride) {
  Vec<T> peaks[kBand / kLanes<T>], totals[kBand / kLanes<T>];
  const i64 vectors = divide_up(width, kLanes<T>);
  for (i64 i = 0; i < vectors; ++i) peaks[i] = splat(-kInfinity<T>), totals[i] = Vec<T>{};
  const auto sweep = [&](const auto& body) {
    for (i64 row = 0; row < length; ++row) {
      const Operands<T> line = band + row * stride;
      along_line<T>(width, [&](auto place) {
        const size_t index = size_t(place.at) / kLanes<T>;
        body(place, line, peaks[index], totals[index]);
      });
    }
  };
  using V = Vec<T>;
  if (form == Form::Plain || form == Form::Log) {
    const bool plain = form == Form::Plain;
    sweep([](auto place, auto line, V& peak, V&) { peak = fast_max(peak, place.read(line.in)); });
    sweep([=](auto place, auto line, V& peak, V& total) {
      const V shifted = place.read(line.in) - peak, weight = exp(shifted);
      total += weight;
      place.write(line.out, plain ? weight : shifted);
    });
    for (i64 i = 0; i < vectors; ++i) totals[i] = plain ? 1 / totals[i] : log(totals[i]);
    sweep([=](auto place, auto line, V&, V& total) {
      place.write(line.out, plain ? place.read(line.out) * total : place.read(line.out) - total);
    });
  } else {
    const bool plain = form == Form::PlainBackward;
    sweep([=](auto place, auto line, V&, V& total) {
      total += plain ? place.read(line.in) * place.read(line.result) : place.read(line.in);
    });
    sweep([=](auto place, auto line, V&, V& total) {
      const V grad = place.read(line.in), result = place.read(line.result);
      place.write(line.out, plain ? (grad - total) * result : grad - exp(result) * total);
    });
  }
}

// Short rows would leave lanes idle, so they are turned into columns.
template <class T>
[[gnu::noinline]] void along_short_rows(Form form, Operands<T> rows, i64 count, i64 length) {
  constexpr i64 kRows = 64;
  alignas(64) T in[kShortRow * kRows], result[kShortRow * kRows];
  for (; count > 0; count -= kRows, rows = rows + kRows * length) {
    const i64 width = std::min(kRows, count);
    pack_matrix(in, kRows, row_major(rows.in, length).transposed(), length, width);
    if (form >= Form::PlainBackward) {
      pack_matrix(result, kRows, row_major(rows.result, length).transposed(), length, width);
    }
    along_columns<T>(form, {in, in, result}, round_up(width, kLanes<T>), length, kRows);
    copy_matrix(rows.out, length, row_major(in, kRows).transposed(), width, length);
  }
}

bool run(Form form, const View& out, const View& input, const View& result, i64 dim) {
  if (dim < 0) dim += input.ndim;
  if (dim < 0 || dim >= input.ndim) {
    fail(ErrorKind::Runtime, "dim ", dim, " is out of range for shape ", input.sizes());
  }
  expect_elements("the result", out, input.numel);
  expect_elements("output", result, input.numel);
  if (!input.numel) return true;
  const i64 length = input.shape[dim];
  i64 outer = 1, inner = 1;
  for (int d = 0; d < input.ndim; ++d) (d < dim ? outer : inner) *= d == dim ? 1 : input.shape[d];
  with_arithmetic_type(out.dtype, [&]<class T> {
    const Dense<T> to(out, Dense<T>::Use::Write), from(input);
    const Dense<T> forward(form >= Form::PlainBackward ? result : from.view());
    const Operands<T> all{to.data(), from.data(), forward.data()};
    constexpr i64 kGrain = 8192;
    if (inner == 1) {
      parallel_for(outer, divide_up(kGrain, length + 8), [&](i64 begin, i64 end) {
        const bool turn = length <= kShortRow && end - begin >= kLanes<T>;
        (turn ? along_short_rows<T> : along_rows<T>)(form, all + begin * length, end - begin,
                                                     length);
      });
    } else {
      const i64 share = round_up(divide_up(inner, divide_up(thread_count(), outer)), 16);
      const i64 width = std::min({kBand, inner, share}), bands = divide_up(inner, width);
      parallel_for(outer * bands, divide_up(kGrain, length * width), [&](i64 begin, i64 end) {
        for (i64 task = begin; task < end; ++task) {
          const i64 column = task % bands * width;
          along_columns(form, all + (task / bands * length * inner + column),
                        std::min(width, inner - column), length, inner);
        }
      });
    }
    to.write_back();
  });
  return true;
}

}  // namespace

TP_KERNEL(_softmax) {
  return run(Form::Plain, call.out(), call[0].tensor(), call[0].tensor(), call[1].integer());
}

TP_KERNEL(_log_softmax) {
  return run(Form::Log, call.out(), call[0].tensor(), call[0].tensor(), call[1].integer());
}

TP_KERNEL(_softmax_backward) {
  return run(Form::PlainBackward, call.out(), call[0].tensor(), call[1].tensor(),
             call[2].integer());
}

TP_KERNEL(_log_softmax_backward) {
  return run(Form::LogBackward, call.out(), call[0].tensor(), call[1].tensor(), call[2].integer());
}

}  // namespace tp::cpu::TP_ISA
