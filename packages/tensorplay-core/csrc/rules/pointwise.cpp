// The pointwise family: operands broadcast and promote, and the other parameters are attributes.
#include "rules/rules.h"

namespace tp {
namespace {

// Mirrored by tensorplay._families.
enum Flags {
  kIntToFloat = 1,  // integers compute in the default dtype
  kBoolResult = 2,
  kRealResult = 4,        // of complex operands
  kFirstIsCondition = 8,  // a bool tensor that takes no part in promotion
  kDivides = 16,        // on integers it can fail midway, and must not leave a tensor half written
  kNeedsNoTensor = 32,  // every operand may be a number
  kRefusesBool = 64,
};

bool is_operand(const Plan& plan, size_t index) {
  return plan.definition.parameters[index].kind <= Kind::Operand && plan.args[index] != Py_None;
}

void pointwise_rule(Plan& plan) {
  const i64 flags = plan.flags();
  Device& device = plan.common_device();
  Promotion promotion;
  const Tensor* model = nullptr;  // the output is laid out like the first operand of its shape
  Shape shape;
  for (size_t i = 0; i < plan.args.size(); ++i) {
    if (!is_operand(plan, i)) continue;
    const Tensor* tensor = as<Tensor>(plan.args[i]);
    if (flags & kRefusesBool &&
        (tensor ? tensor->dtype == DType::Bool : PyBool_Check(plan.args[i]))) {
      fail(ErrorKind::Runtime,
           "bool operands are not supported; convert them, or use `~` to invert a mask and `^` to "
           "compare two");
    }
    if (i || !(flags & kFirstIsCondition)) {
      promotion.add(plan.args[i]);
    } else if (plan.args.tensor(0).dtype != DType::Bool) {
      fail(ErrorKind::Runtime, "expected the condition to be a boolean tensor, but got ",
           tensor->dtype);
    }
    if (!tensor) continue;
    model ? broadcast_into(shape, tensor->shape) : shape.append(tensor->shape);
    if (!model || model->shape != shape || (repeats_elements(*model) && tensor->shape == shape))
      model = tensor;
  }
  if (!model && !(flags & kNeedsNoTensor)) {
    fail(ErrorKind::Type, "at least one operand must be a Tensor, but all are numbers");
  }
  DType dtype = promotion.result();
  if (flags & kIntToFloat && !is_inexact(dtype)) dtype = default_dtype;
  plan.compute = dtype;
  for (size_t i = 0; i < plan.args.size(); ++i) {
    if (plan.definition.parameters[i].kind != Kind::Number || plan.args[i] == Py_None) continue;
    const Category category = category_of(to_number(plan.args[i]).dtype);
    if (category > std::max(category_of(dtype), Category::Integer)) {
      fail(ErrorKind::Runtime, "argument '", to_text(plan.definition.parameters[i].name.get()),
           "' must not be a ", Py_TYPE(plan.args[i])->tp_name, " for tensors of dtype ", dtype);
    }
  }
  if (flags & kBoolResult) dtype = DType::Bool;
  if (flags & kRealResult) dtype = real_dtype(dtype);

  if (can_write_directly(plan, shape, dtype, true) && !(flags & kDivides && !is_inexact(dtype))) {
    plan.outs.push_back(plan.destination);
  } else if (model && !model->contiguous && model->shape == shape) {
    plan.outs.push_back(empty_like(*model, dtype, device));
  } else {
    plan.outs.push_back(empty_tensor(shape, dtype, device));
  }
}

// Each operand becomes a number, or a tensor of the compute dtype and the output's shape.
void simplify_operands(Plan& plan) {
  const Ref<> shape = to_python(plan.outs[0]->shape);
  for (size_t i = 0; i < plan.args.size(); ++i) {
    const Tensor* tensor = is_operand(plan, i) ? as<Tensor>(plan.args[i]) : nullptr;
    const DType dtype = !i && plan.flags() & kFirstIsCondition ? DType::Bool : plan.compute;
    if (tensor && (tensor->dtype != dtype || tensor->shape != plan.outs[0]->shape ||
                   &tensor->device() != plan.device)) {
      plan.args.set(i, call(TP_PYTHON("_fallback", simplify_operand), tensor, shape,
                            dtype_object(dtype), plan.device));
    }
  }
}
TP_FAMILY(pointwise, pointwise_rule, simplify_operands);

}  // namespace
}  // namespace tp
