// Views in the graph: each knows how to remake itself from its base.
#include "autograd/record.h"
#include "engine/dispatch.h"
#include "engine/state.h"

namespace tp {
namespace {

// A loop such as `x = x[1:]` must not grow a chain without bound.
constexpr int kMaxSteps = 32;

// One step that goes straight from the base to the view's layout.
std::shared_ptr<const ViewStep> restriding_step(const Tensor& view) {
  auto step = std::make_shared<ViewStep>();
  step->definition = expect<Op>(TP_PYTHON("_ops.views", _restride)).definition;
  step->args = {to_python(view.shape), to_python(view.strides),
                to_python(view.offset - view.base->offset)};
  step->output_index = -1, step->depth = 1;
  return step;
}

bool can_restride(const Tensor& view) {
  return view.dtype == view.base->dtype && !view.base->handler;
}

bool lies_within_base(const Tensor& view) {
  const Tensor& base = *view.base;
  return view.storage.get() == base.storage.get() && base.is_dense() &&
         view.offset >= base.offset &&
         (!view.numel ||
          view.offset + checked_span(view.shape, view.strides) <= base.offset + base.numel);
}

std::shared_ptr<const ViewStep> make_step(const Tensor& view, const Tensor& parent,
                                          const Definition& definition, const Arguments& args,
                                          int index) {
  const int depth = parent.step ? parent.step->depth : 0;
  if (depth >= kMaxSteps && can_restride(view)) return restriding_step(view);
  if (depth >= 100 * kMaxSteps) {
    fail(ErrorKind::Runtime, "a chain of more than ", depth,
         " views is too long; clone() one of them");
  }
  auto step = std::make_shared<ViewStep>();
  step->previous = parent.step, step->definition = &definition;
  for (PyObject* arg : args.all().subspan(1)) step->args.push_back(arg);
  step->output_index = index, step->depth = depth + 1;
  return step;
}

// The steps from the base, each as (op, arguments, output index).
Ref<> steps_of(Tensor& view) {
  // The steps are for the layout that the base had, before an op such as `unsqueeze_`.
  if (view.linked_layout != view.base->layout_changes) {
    if (!can_restride(view) || !lies_within_base(view)) {
      fail(ErrorKind::Runtime, "the base of this view has been reshaped or given new data since ",
           "the view was made, so its gradient cannot be traced; take the view again");
    }
    view.step = restriding_step(view), view.linked_layout = view.base->layout_changes;
  }
  Ref<> steps = own(PyList_New(0));
  for (auto step = view.step; step; step = step->previous) {
    const Ref<> args = make_tuple(step->args.size(), [&](size_t i) { return step->args[i]; });
    check(PyList_Append(steps.get(), own(Py_BuildValue("OOi", step->definition->function,
                                                       args.get(), step->output_index))
                                         .get()));
  }
  check(PyList_Reverse(steps.get()));
  return steps;
}

}  // namespace

void link_views(const Definition& definition, const Arguments& args, PyObject* result) {
  Tensor& parent = args.tensor(0);
  const auto link = [&](Tensor& view, int index) {
    if (&view == &parent || &view == parent.base.get()) {
      fail(ErrorKind::Runtime, "a handler must answer a view op with a new tensor");
    }
    view.base = parent.base ? parent.base.get() : &parent;
    view.version_cell = parent.shared_version();
    view.is_inference = parent.is_inference;
    view.linked_version = view.version();
    view.linked_layout = parent.base ? parent.linked_layout : parent.layout_changes;
    view.viewed_without_grad = !grad_enabled() || (parent.base && parent.viewed_without_grad);
    if (!view.viewed_without_grad) view.step = make_step(view, parent, definition, args, index);
  };
  if (!PyTuple_Check(result)) return link(expect<Tensor>(result), -1);
  for (int i = 0; i < PyTuple_GET_SIZE(result); ++i)
    link(expect<Tensor>(PyTuple_GET_ITEM(result, i)), i);
}

void unlink_view(Tensor& view) {
  if (view.base) ++view.layout_changes;
  view.step = nullptr, view.viewed_without_grad = false;
  view.base = nullptr;
}

void refresh_view(Tensor& view) {
  if (view.viewed_without_grad && view.history.node && view.base->history.node) {
    fail(ErrorKind::Runtime, "this view was made inside a custom Function and its base has since ",
         "been modified inplace, which would bypass that Function's backward; clone() its output");
  }
  if (!view.viewed_without_grad && view.base->requires_grad) {
    SwitchScope switches(kNoOverrides, kNoGrad | kInference | kAutocast);
    SettingScope no_handler(kHandler, nullptr);
    const Ref<> fresh = call(TP_PYTHON("autograd._view_writes", replay), view.base, steps_of(view));
    const Edge history = expect<Tensor>(fresh.get()).history;
    if (history.node) set_history(view, *history.node, history.index, false);
  }
  view.linked_version = view.version();
}

void record_write_to_base(Tensor& view) {
  call(TP_PYTHON("autograd._view_writes", record), view.base, &view, steps_of(view));
  view.linked_version = -1;  // from now on its gradient flows through the base
}

}  // namespace tp
