// An op: one object that is the function, the method and the operator.
#pragma once

#include <vector>

#include "engine/numbers.h"
#include "engine/tensor.h"

namespace tp {

inline constexpr int kMaxParameters = 32;

// What a parameter takes, from its annotation. Mirrored by tensorplay._registry.
enum class Kind : uint8_t {
  Tensor,
  Operand,     // a tensor or a number
  Tensors,     // arrives as a tuple
  HostTensor,  // stays on the host whatever device the op runs on
  Int,
  Float,
  Number,
  Bool,
  Ints,   // an int or a sequence of them; arrives as a tuple
  Sizes,  // the same, and may be spread: `x.view(2, 3)`
  DType,
  Device,  // arrives bound
  Text,
  Any,
  Rest,  // *args
};

struct Parameter {
  Ref<> name;
  Ref<> fallback;  // the default; null if there is none
  Kind kind;
  bool optional;
  bool mutated;
};

// One value per parameter. The caller keeps the originals alive; replacements are kept here.
class Arguments {
 public:
  explicit Arguments(size_t count) : count_(count) { std::fill_n(items_, count, nullptr); }
  Arguments(const Arguments& other) : count_(other.count_) {
    for (size_t i = 0; i < count_; ++i) items_[i] = other.items_[i];
  }
  size_t size() const { return count_; }
  PyObject* operator[](size_t index) const { return items_[index]; }
  std::span<PyObject* const> all() const { return {items_, count_}; }
  void borrow(size_t index, PyObject* value) { items_[index] = value; }
  void set(size_t index, Ref<> value) { items_[index] = kept_.push_back(std::move(value)).get(); }

  PyObject* at(size_t index) const {
    if (index >= count_) fail(ErrorKind::Type, "the op has too few parameters for its family");
    return items_[index];
  }
  Tensor& tensor(size_t index) const { return expect<Tensor>(at(index)); }
  i64 integer(size_t index) const { return to_integer(at(index)); }
  Shape ints(size_t index) const { return to_shape(at(index)); }
  bool is_none(size_t index) const { return index >= count_ || items_[index] == Py_None; }

 private:
  size_t count_;
  PyObject* items_[kMaxParameters];
  SmallVector<Ref<>, 2> kept_;
};

// How one or several inputs get their gradients.
struct Formula {
  // What the function asks for, by its parameters' names. Mirrored by tensorplay._registry.
  enum class Source : uint8_t { Grad, Grads, Needs, Argument, Shape, Strides, DType, Out, Outs };
  struct Request {
    Source source;
    int parameter;  // for Out, which output
    int slot;       // among the node's saved values; -1 for what is known only in the backward pass
  };

  Ref<> function;
  uint32_t inputs;  // a bit per parameter
  bool returns_tuple;
  std::vector<Request> requests;
};

struct Plan;

// What ops of one family share: how the outputs follow from the arguments.
struct Family {
  void (*rule)(Plan&);
  // Puts the arguments in the simple form that Python kernels get. May be null.
  void (*simplify)(Plan&) = nullptr;
  bool is_view = false;
};

struct Kernel {
  KernelFunction native = nullptr;
  Ref<> python;
  explicit operator bool() const { return native || python; }
};

// Never freed, so graph nodes and view steps refer to it by plain pointer.
struct Definition {
  std::string name;
  std::vector<Parameter> parameters;
  size_t positional_count = 0;
  Ref<> keyword_names;  // of the keyword-only parameters
  bool has_rest = false;
  bool has_mutated = false;
  bool takes_out = false;
  bool has_autocast_policy = false;

  const Family* family = nullptr;  // null for a composite
  Ref<> option;                    // the family's: a Python rule, or flags
  Ref<> body;                      // the decomposition
  Ref<> target;                    // if set, the body only prepares this op's arguments
  Ref<> result_type;               // a named tuple
  std::vector<Kernel> kernels;     // by device slot

  std::vector<Formula> formulas;
  std::vector<Formula::Request> saves;  // by slot
  uint32_t differentiable_inputs = ~0u;
  size_t differentiable_outputs = 0;  // the leading ones

  PyObject* function = nullptr;  // the Op that is its functional form
  PyObject* in_place = nullptr;

  const Kernel* kernel_for(const Device& device) const {
    return device.slot < kernels.size() && kernels[device.slot] ? &kernels[device.slot] : nullptr;
  }
};

struct Op {
  PyObject_HEAD static inline PyTypeObject* type;

  // Mirrored by tensorplay._registry.
  enum Form : unsigned { kInPlace = 1, kOperator = 2, kReflected = 4 };

  vectorcallfunc vectorcall = nullptr;
  Definition* definition = nullptr;
  unsigned form = 0;
  PyObject* dict = nullptr;
  PyObject* weak_references = nullptr;
};

// Matches a call to the parameters, converting and checking each value. An operator's operand of
// the wrong type gives false instead of an error. `out` receives the keyword of that name.
bool bind(const Op& op, std::span<PyObject* const> given, PyObject* keywords, Arguments& args,
          PyObject*& out);

Ref<> call_body(const Definition& definition, const Arguments& args);

// Calls `visit(tensor, parameter index)` for each tensor, those inside tuples too.
template <class Visit>
void for_each_tensor(const Definition& definition, const Arguments& args, const Visit& visit) {
  for (size_t i = 0; i < args.size(); ++i) {
    const Kind kind = definition.parameters[i].kind;
    if (kind > Kind::HostTensor && kind < Kind::Any) continue;
    if (PyTuple_Check(args[i])) {
      for (PyObject* item : items_of(args[i])) {
        if (Tensor* tensor = as<Tensor>(item)) visit(*tensor, i);
      }
    } else if (Tensor* tensor = args[i] == Py_None ? nullptr : as<Tensor>(args[i])) {
      visit(*tensor, i);
    }
  }
}

void add_op_type(PyObject* module);

}  // namespace tp
