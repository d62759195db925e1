// Cross entropy against class indices, without ever storing the log-probabilities.
#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/simd/lines.h"

namespace tp::cpu::TP_ISA {
namespace {

struct Targets {
  const i64* data;
  i64 stride, rows, classes, ignored;

  Targets(const View& input, const View& target, i64 ignore_index) : ignored(ignore_index) {
    if (input.ndim != 2 || target.ndim != 1 || target.numel != input.shape[0] ||
        target.dtype != DType::Int64) {
      fail(ErrorKind::Runtime, "expected input (N, C) and int64 target (N,), but got ",
           input.sizes(), " and ", target.dtype, " ", target.sizes());
    }
    data = target.as<i64>(), stride = target.strides[0];
    rows = input.shape[0], classes = input.shape[1];
    // Checked ahead of the threads, so that the error names the first bad target.
    for (i64 row = 0; row < rows; ++row) (*this)[row];
  }

  // The row's class, or -1 if it is ignored.
  i64 operator[](i64 row) const {
    const i64 target = data[row * stride];
    if (target == ignored) return -1;
    if (target < 0 || target >= classes) {
      fail(ErrorKind::Index, "Target ", target, " is out of bounds for ", classes, " classes");
    }
    return target;
  }

  i64 grain() const { return 8192 / (classes + 32) + 1; }
};

}  // namespace

TP_KERNEL(_cross_entropy) {
  const Targets targets(call[0].tensor(), call[1].tensor(), call[2].integer());
  expect_elements("loss", call.out(0), targets.rows);
  expect_elements("logsumexp", call.out(1), targets.rows);
  with_arithmetic_type(call[0].tensor().dtype, [&]<class T> {
    const Dense<T> input(call[0].tensor());
    const Dense<T> loss(call.out(0), Dense<T>::Use::Write), sums(call.out(1), Dense<T>::Use::Write);
    const i64 classes = targets.classes;
    parallel_for(targets.rows, targets.grain(), [&](i64 begin, i64 end) {
      // Rows go in groups, whose logarithms are taken together.
      for (i64 first = begin; first < end; first += kLanes<T>) {
        const i64 count = std::min<i64>(kLanes<T>, end - first);
        T peaks[kLanes<T>], totals[kLanes<T>] = {};
        for (i64 i = 0; i < count; ++i) {
          const T* line = input.data() + (first + i) * classes;
          const T peak = peaks[i] = max_of_line(line, classes);
          totals[i] = sum_line<T, 1>(classes, [&](auto place) {
            __builtin_prefetch(line + classes + place.at);
            return exp_weight(place.read(line, -kInfinity<T>) - peak);
          });
        }
        store(totals, log(load(totals)));
        for (i64 i = 0, row = first; i < count; ++i, ++row) {
          const i64 target = targets[row];
          sums.data()[row] = peaks[i] + totals[i];
          loss.data()[row] =
              target < 0 ? 0 : peaks[i] - input.data()[row * classes + target] + totals[i];
        }
      }
    });
    loss.write_back(), sums.write_back();
  });
  return true;
}

TP_KERNEL(_cross_entropy_backward) {
  const Targets targets(call[1].tensor(), call[2].tensor(), call[4].integer());
  expect_elements("grad", call[0].tensor(), targets.rows);
  expect_elements("logsumexp", call[3].tensor(), targets.rows);
  expect_elements("grad_input", call.out(), call[1].tensor().numel);
  with_arithmetic_type(call[1].tensor().dtype, [&]<class T> {
    const Dense<T> grad(call[0].tensor()), input(call[1].tensor()), sums(call[3].tensor());
    const Dense<T> result(call.out(), Dense<T>::Use::Write);
    const i64 classes = targets.classes;
    parallel_for(targets.rows, targets.grain(), [&](i64 begin, i64 end) {
      for (i64 row = begin; row < end; ++row) {
        const T* line = input.data() + row * classes;
        T* out = result.data() + row * classes;
        const i64 target = targets[row];
        T shift = sums.data()[row];
        const T scale = target < 0 ? 0 : grad.data()[row];
        T factor = scale;
        // A large logsumexp has too few bits left for its fraction, so the sum is taken afresh.
        if (std::abs(shift) > 64) [[unlikely]] {
          shift = max_of_line(line, classes);
          factor /= sum_line<T, 1>(classes, [&](auto place) {
            return exp_weight(place.read(line, -kInfinity<T>) - shift);
          });
        }
        along_line<T>(classes, [&](auto place) {
          place.write(out, exp_weight(place.read(line, -kInfinity<T>) - shift) * factor);
        });
        if (target >= 0) out[target] -= scale;
      }
    });
    result.write_back();
  });
  return true;
}

}  // namespace tp::cpu::TP_ISA
