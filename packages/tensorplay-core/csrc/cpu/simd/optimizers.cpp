// Steps of Adam and SGD, each in one pass over memory.
#include "cpu/simd/lines.h"
#include "cpu/tensor_lists.h"
#include "cpu/workspace.h"

namespace tp::cpu::TP_ISA {
namespace {

void expect_tensors(const char* name, std::span<const View> list, size_t count) {
  if (list.size() == count) return;
  fail(ErrorKind::Runtime, "expected ", count, " ", name, ", but got ", list.size());
}

struct Adam {
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled, maximize;

  // What depends on a parameter's count of steps.
  struct Corrections {
    double step, step_size, deviation_scale;
  };

  Corrections corrections(double step) const {
    return {step, lr / (1 - std::pow(beta1, step)), 1 / std::sqrt(1 - std::pow(beta2, step))};
  }

  template <class T>
  void update(void* const* data, i64 count, const Corrections& corrections) const {
    T *params = static_cast<T*>(data[0]), *grads = static_cast<T*>(data[1]);
    T *means = static_cast<T*>(data[2]), *squares = static_cast<T*>(data[3]);
    T* largest = static_cast<T*>(data[4]);
    const T sign = maximize ? -1 : 1, shrink = decoupled ? 1 - lr * weight_decay : 1;
    const T decay = decoupled ? 0 : weight_decay, floor = eps;
    const T mean_gain = 1 - beta1, square_kept = beta2, square_gain = 1 - beta2;
    const T step_size = corrections.step_size, deviation_scale = corrections.deviation_scale;
    // As in lerp, the mean moves from whichever end is nearer, so that beta1 = 0 is exact.
    const bool from_mean = mean_gain < T(0.5);
    const T distance = from_mean ? mean_gain : mean_gain - 1;
    along_line<T>(count, [&](auto place) {
      const Vec<T> param = place.read(params), before = place.read(means);
      Vec<T> grad = place.read(grads) * sign;
      if (decay != 0) grad += decay * param;
      const Vec<T> mean = (from_mean ? before : grad) + (grad - before) * distance;
      Vec<T> square = place.read(squares) * square_kept + square_gain * grad * grad;
      place.write(means, mean), place.write(squares, square);
      if (largest) {
        const Vec<T> record = place.read(largest);
        place.write(largest, square = record != record ? record : fast_max(record, square));
      }
      place.write(params,
                  param * shrink - step_size * mean / (sqrt(square) * deviation_scale + floor));
    });
  }
};

struct Sgd {
  double lr, momentum, dampening, weight_decay;
  bool nesterov, maximize, first;

  template <class T>
  void update(void* const* data, i64 count) const {
    T *params = static_cast<T*>(data[0]), *grads = static_cast<T*>(data[1]);
    T* buffers = static_cast<T*>(data[2]);
    const T sign = maximize ? -1 : 1, decay = weight_decay, rate = lr;
    const T kept = momentum, gain = 1 - dampening;
    along_line<T>(count, [&, first = first, nesterov = nesterov](auto place) {
      const Vec<T> param = place.read(params);
      Vec<T> grad = place.read(grads) * sign;
      if (decay != 0) grad += decay * param;
      if (buffers) {
        const Vec<T> velocity = first ? grad : place.read(buffers) * kept + gain * grad;
        place.write(buffers, velocity);
        grad = nesterov ? grad + kept * velocity : velocity;
      }
      place.write(params, param - rate * grad);
    });
  }
};

}  // namespace

TP_KERNEL(_adam_step) {
  const std::span<const View> params = call[0].tensors(), steps = call[5].tensors();
  const TensorLists tensors{
      {params, call[1].tensors(), call[2].tensors(), call[3].tensors(), call[4].tensors()}};
  const Adam adam{call[6].real(),  call[7].real(),  call[8].real(), call[9].real(),
                  call[10].real(), call[11].flag(), call[12].flag()};
  expect_tensors("grads", tensors.lists[1], params.size());
  expect_tensors("exp_avgs", tensors.lists[2], params.size());
  expect_tensors("exp_avg_sqs", tensors.lists[3], params.size());
  expect_tensors("steps", steps, params.size());
  if (!tensors.are_alike()) return false;
  for (const View& step : steps) {
    if (step.numel != 1 || (step.dtype != DType::Float32 && step.dtype != DType::Float64)) {
      return false;
    }
  }
  const Workspace scratch(params.size() * sizeof(Adam::Corrections));
  Adam::Corrections* corrections = scratch.as<Adam::Corrections>();
  for (size_t i = 0; i < steps.size(); ++i) {
    const double step =
        steps[i].dtype == DType::Float32 ? ++*steps[i].as<float>() : ++*steps[i].as<double>();
    corrections[i] =
        i && step == corrections[i - 1].step ? corrections[i - 1] : adam.corrections(step);
  }
  // Beside such an eps, the root of a subnormal number is nothing.
  const bool flush = adam.eps >= 1e-12;
  tensors.update(flush, [&](size_t index, void* const* data, i64 count) {
    with_arithmetic_type(params[index].dtype,
                         [&]<class T> { adam.update<T>(data, count, corrections[index]); });
  });
  return true;
}

TP_KERNEL(_sgd_step) {
  const std::span<const View> params = call[0].tensors();
  const TensorLists tensors{{params, call[1].tensors(), call[2].tensors()}};
  const Sgd sgd{call[3].real(), call[4].real(), call[5].real(), call[6].real(),
                call[7].flag(), call[8].flag(), call[9].flag()};
  expect_tensors("grads", tensors.lists[1], params.size());
  if (sgd.momentum != 0) expect_tensors("momentum_buffers", tensors.lists[2], params.size());
  if (!tensors.are_alike()) return false;
  tensors.update(sgd.momentum != 0, [&](size_t index, void* const* data, i64 count) {
    with_arithmetic_type(params[index].dtype, [&]<class T> { sgd.update<T>(data, count); });
  });
  return true;
}

}  // namespace tp::cpu::TP_ISA
