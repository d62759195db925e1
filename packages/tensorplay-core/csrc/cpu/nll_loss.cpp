// The negative log-likelihood of class indices. It reads one score for each target, where it lies.
#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/registry.h"
#include "cpu/walk.h"

namespace tp::cpu {
namespace {

// Fixed, so that the sums do not depend on the number of threads.
constexpr i64 kTargetsPerTask = 2048;

struct Sums {
  double losses = 0, weights = 0;
};

[[noreturn, gnu::noinline]] void reject_target(i64 label, i64 classes) {
  fail(ErrorKind::Index, "Target ", label, " is out of bounds for ", classes, " classes");
}

// `losses` is null if only the sums are wanted.
template <class T>
Sums pick_scores(const Call& call, T* losses) {
  const View &input = call[0].tensor(), &target = call[1].tensor();
  const View* weight = call[2].is_none() ? nullptr : &call[2].tensor();
  const i64 classes = input.shape[1], class_stride = input.strides[1], ignored = call[3].integer();
  require_fit(!weight ||
              (weight->ndim == 1 && weight->numel == classes && weight->dtype == input.dtype));
  Walk<2> walk;
  for (int dim = 0; dim < target.ndim; ++dim) {
    const int own = dim ? dim + 1 : 0;
    require_fit(target.shape[dim] == input.shape[own]);
    walk.add(target.shape[dim], {input.strides[own], target.strides[dim]});
  }
  const i64 tasks = (target.numel + kTargetsPerTask - 1) / kTargetsPerTask;
  const auto pick_run = [=, scores = input.as<T>(), labels = target.as<i64>(), step = walk.step(0),
                         label_step = walk.step(1), weights = weight ? weight->as<T>() : nullptr,
                         weight_step = weight ? weight->strides[0] : 0](i64 place, i64 length,
                                                                        auto at, Sums sums) {
    for (i64 i = 0; i < length; ++i) {
      const i64 label = labels[at[1] + i * label_step];
      double loss = 0;
      if (label != ignored) {
        if (uint64_t(label) >= uint64_t(classes)) reject_target(label, classes);
        const double scale = weights ? convert<double>(weights[label * weight_step]) : 1;
        loss = -scale * convert<double>(scores[at[0] + i * step + label * class_stride]);
        sums.losses += loss, sums.weights += scale;
      }
      if (losses) losses[place + i] = convert<T>(loss);
    }
    return sums;
  };
  const Buffer<Sums> parts(tasks);
  parallel_for(tasks, 1, [&](i64 task, i64 last) {
    for (; task < last; ++task) {
      Sums sums;
      const i64 begin = task * kTargetsPerTask;
      walk.runs(begin, std::min(begin + kTargetsPerTask, target.numel),
                [&](i64 place, i64 length, auto at) { sums = pick_run(place, length, at, sums); });
      parts[task] = sums;
    }
  });
  Sums total;
  for (i64 task = 0; task < tasks; ++task) {
    total.losses += parts[task].losses, total.weights += parts[task].weights;
  }
  return total;
}

void store_number(const View& to, double value) {
  copy_view(to, {reinterpret_cast<char*>(&value), nullptr, nullptr, 1, 0, DType::Float64, true});
}

}  // namespace

TP_KERNEL(_nll_loss) {
  const View &out = call.out(0), &input = call[0].tensor(), &target = call[1].tensor();
  const std::string_view reduction = call[4].text();
  const bool each = reduction == "none";
  require_fit(target.dtype == DType::Int64 && target.ndim && input.ndim == target.ndim + 1 &&
              out.dtype == input.dtype && out.contiguous && out.numel == (each ? target.numel : 1));
  return with_type_among<float, double, Half, BrainHalf>(input.dtype, [&]<class T>() {
    const Sums sums = pick_scores(call, each ? out.as<T>() : nullptr);
    if (!each) store_number(out, reduction == "mean" ? sums.losses / sums.weights : sums.losses);
    store_number(call.out(1), sums.weights);
  });
}

}  // namespace tp::cpu
