// Running one node backwards.
#include "autograd/node.h"

namespace tp {
namespace {

using Source = Formula::Source;

Ref<> value_for(const Formula::Request& request, const Formula& formula, Node& node,
                const Gradients& grads, uint32_t wanted_parameters) {
  if (request.source == Source::Grad) return or_none(grads[0]);
  if (request.source == Source::Grads) return to_python(grads);
  if (request.source != Source::Needs) return unpack(node, request.slot);
  uint32_t rest = formula.inputs;
  return make_tuple(std::popcount(rest), [&](size_t) {
    const int parameter = std::countr_zero(rest);
    rest &= rest - 1;
    return to_python(bool(wanted_parameters >> parameter & 1));
  });
}

void apply_formulas(Node& node, const Gradients& grads, std::span<const bool> wanted,
                    Gradients& results) {
  const Definition& definition = *node.definition;
  uint32_t parameters = 0, served = 0;
  for (size_t i = 0; i < wanted.size(); ++i)
    parameters |= uint32_t(wanted[i]) << node.inputs[i].parameter;
  for (const Formula& formula : definition.formulas) {
    if (!(formula.inputs & parameters)) continue;
    served |= formula.inputs;
    SmallVector<Ref<>, 8> values;
    SmallVector<PyObject*, 8> args;
    for (const Formula::Request& request : formula.requests) {
      args.push_back(values.push_back(value_for(request, formula, node, grads, parameters)).get());
    }
    const Ref<> answer = call_with(formula.function.get(), args);
    for (size_t i = 0; i < wanted.size(); ++i) {
      const Node::Input& input = node.inputs[i];
      if (!wanted[i] || !(formula.inputs >> input.parameter & 1)) continue;
      Ref<> grad = answer;
      if (formula.returns_tuple) {
        grad = own(PySequence_GetItem(
            grad.get(), std::popcount(formula.inputs & ((1u << input.parameter) - 1))));
      }
      if (input.position >= 0 && grad.get() != Py_None)
        grad = own(PySequence_GetItem(grad.get(), input.position));
      if (grad.get() != Py_None) results[i] = &expect<Tensor>(grad.get());
    }
  }
  if (const uint32_t missing = parameters & ~served) {
    fail(ErrorKind::Unsupported, definition.name, "() has no derivative with respect to '",
         to_text(definition.parameters[std::countr_zero(missing)].name.get()), "'");
  }
}

}  // namespace

void apply(Node& node, const Gradients& grads, std::span<const bool> wanted, Gradients& results) {
  results.resize(node.inputs.size());
  if (!node.definition) {
    const Ref<> method = own(PyObject_GetAttrString(as_object(&node), "apply"));
    from_python(call_with(method.get(), items_of(to_python(grads).get())).get(), results.size(),
                node, results);
  } else if (std::ranges::any_of(grads, [](const Ref<Tensor>& grad) { return bool(grad); })) {
    apply_formulas(node, grads, wanted, results);
  }
}

}  // namespace tp
