// Matrix products.
#include "rules/rules.h"

namespace tp {
namespace {

void check_same_dtype(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype) {
    fail(ErrorKind::Runtime, "expected the operands to have the same dtype, but got ", a.dtype,
         " and ", b.dtype);
  }
}

[[noreturn]] void refuse_shapes(Ints a, Ints b) {
  fail(ErrorKind::Runtime, "mat1 and mat2 shapes cannot be multiplied: ", a, " and ", b);
}

// (..., m, k) times (..., k, n); the leading dimensions broadcast.
void matmul_rule(Plan& plan) {
  const Tensor &a = plan.args.tensor(0), &b = plan.args.tensor(1);
  if (a.ndim() < 2 || b.ndim() < 2 || a.shape[a.ndim() - 1] != b.shape[b.ndim() - 2])
    refuse_shapes(a.shape, b.shape);
  check_same_dtype(a, b);
  Shape shape = Ints(a.shape).first(a.ndim() - 2);
  broadcast_into(shape, Ints(b.shape).first(b.ndim() - 2));
  shape.push_back(a.shape[a.ndim() - 2]), shape.push_back(b.shape[b.ndim() - 1]);
  plan.outs.push_back(empty_tensor(shape, a.dtype, plan.common_device()));
}
TP_FAMILY(matmul, matmul_rule);

// (..., k) times the transpose of (n, k), plus a bias of (n,).
void linear_rule(Plan& plan) {
  const Tensor &input = plan.args.tensor(0), &weight = plan.args.tensor(1);
  if (!input.ndim() || weight.ndim() != 2) refuse_shapes(input.shape, weight.shape);
  Shape shape = input.shape;
  if (shape.back() != weight.shape[1])
    refuse_shapes(shape, Shape{weight.shape[1], weight.shape[0]});
  check_same_dtype(input, weight);
  shape.back() = weight.shape[0];
  if (!plan.args.is_none(2)) {
    const Tensor& bias = plan.args.tensor(2);
    check_same_dtype(input, bias);
    if (bias.shape != Shape{weight.shape[0]}) {
      fail(ErrorKind::Runtime, "a bias of shape ", Ints(bias.shape),
           " does not suit a weight of shape ", Ints(weight.shape));
    }
  }
  plan.outs.push_back(empty_tensor(shape, input.dtype, plan.common_device()));
}
TP_FAMILY(linear, linear_rule);

}  // namespace
}  // namespace tp
