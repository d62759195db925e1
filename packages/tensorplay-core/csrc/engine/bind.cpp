// From a Python call to one checked value per parameter.
#include "engine/op.h"

namespace tp {
namespace {

bool is_sequence(PyObject* object) { return PyTuple_Check(object) || PyList_Check(object); }

bool all_of_tuple(PyObject* object, bool (*test)(PyObject*)) {
  return PyTuple_Check(object) && std::ranges::all_of(items_of(object), test);
}

// Whether the value can be used as it is.
bool is_ready(Kind kind, PyObject* value) {
  switch (kind) {
    case Kind::Tensor:
    case Kind::HostTensor: return as<Tensor>(value);
    case Kind::Operand:
      return Py_IS_TYPE(value, Tensor::type) || is_number(value) || as<Tensor>(value);
    case Kind::Tensors:
      return all_of_tuple(value, [](PyObject* item) -> bool { return as<Tensor>(item); });
    case Kind::Int: return PyLong_CheckExact(value);
    case Kind::Float: return PyFloat_CheckExact(value) || PyLong_CheckExact(value);
    case Kind::Number: return is_number(value);
    case Kind::Bool: return PyBool_Check(value);
    case Kind::Ints:
    case Kind::Sizes:
      return all_of_tuple(value, [](PyObject* item) -> bool { return PyLong_CheckExact(item); });
    case Kind::DType: return !PyType_Check(value) && find_dtype(value);
    case Kind::Device: return as<Device>(value) && as<Device>(value)->memory != Memory::Unbound;
    case Kind::Text: return PyUnicode_Check(value);
    default: return true;
  }
}

// Null if the value is of the wrong type. Only the commonest conversions are done here.
Ref<> coerce(Kind kind, PyObject* value) {
  const bool wants_ints = kind == Kind::Ints || kind == Kind::Sizes;
  if (kind == Kind::Device) return as_object(&resolve_device(value));
  if (wants_ints && PyLong_CheckExact(value)) return make_tuple({&value, 1});
  if ((wants_ints || kind == Kind::Tensors) && PyList_Check(value)) {
    Ref<> tuple = own(PyList_AsTuple(value));
    if (is_ready(kind, tuple.get())) return tuple;
  }
  Ref<> coerced = call(TP_PYTHON("_arguments", coerce), to_python(i64(kind)), value);
  return is_ready(kind, coerced.get()) ? coerced : nullptr;
}

[[noreturn]] void refuse(const Parameter& parameter, PyObject* value) {
  Ref<> text =
      call(TP_PYTHON("_arguments", describe_mismatch), to_python(i64(parameter.kind)), value);
  fail(ErrorKind::Type, "argument '", to_text(parameter.name.get()), "' ", to_text(text.get()));
}

int find_parameter(const Definition& definition, PyObject* name) {
  const auto& parameters = definition.parameters;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].name.get() == name && parameters[i].kind != Kind::Rest) return int(i);
  }
  // NumPy's spellings, which PyTorch takes too, and a name that Python reserves.
  constexpr std::pair<std::string_view, std::string_view> aliases[] = {
      {"axis", "dim"}, {"keepdims", "keepdim"}, {"x", "input"},   {"a", "input"},
      {"x1", "input"}, {"x2", "other"},         {"from", "from_"}};
  const std::string_view text = to_text(name);
  const auto find = [&](std::string_view wanted) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (to_text(parameters[i].name.get()) == wanted && parameters[i].kind != Kind::Rest)
        return int(i);
    }
    return -1;
  };
  int found = find(text);
  for (const auto& [alias, meaning] : aliases) {
    if (found < 0 && text == alias) found = find(meaning);
  }
  return found;
}

void place_positional(const Definition& definition, std::span<PyObject* const> given,
                      Arguments& args) {
  const size_t slots = definition.positional_count, last = slots - 1;
  const bool spread = slots && given.size() > slots &&
                      definition.parameters[last].kind == Kind::Sizes && !is_sequence(given[last]);
  if (definition.has_rest || spread) {
    args.set(last, make_tuple(given.subspan(std::min(last, given.size()))));
    given = given.first(std::min(last, given.size()));
  } else if (given.size() > slots) {
    fail(ErrorKind::Type, "takes at most ", slots, " positional arguments, but ", given.size(),
         " were given");
  }
  for (size_t i = 0; i < given.size(); ++i) args.borrow(i, given[i]);
}

}  // namespace

bool bind(const Op& op, std::span<PyObject* const> given, PyObject* keywords, Arguments& args,
          PyObject*& out) {
  const Definition& definition = *op.definition;
  const size_t keyword_count = keywords ? PyTuple_GET_SIZE(keywords) : 0;
  const size_t positional = given.size() - keyword_count;
  place_positional(definition, given.first(positional), args);
  if (op.form & Op::kReflected && positional >= 2 && args.size() >= 2) {
    args.borrow(0, given[1]), args.borrow(1, given[0]);
  }
  for (size_t i = 0; i < keyword_count; ++i) {
    PyObject *name = PyTuple_GET_ITEM(keywords, i), *value = given[positional + i];
    const int index = find_parameter(definition, name);
    if (index >= 0 && !args[index]) {
      args.borrow(index, value);
    } else if (index >= 0) {
      fail(ErrorKind::Type, "got multiple values for argument '", to_text(name), "'");
    } else if (definition.takes_out && !op.form && to_text(name) == "out") {
      out = value == Py_None ? nullptr : value;
    } else if (op.form & Op::kOperator) {
      return false;
    } else {
      fail(ErrorKind::Type, "got an unexpected keyword argument '", to_text(name), "'");
    }
  }
  for (size_t i = 0; i < args.size(); ++i) {
    const Parameter& parameter = definition.parameters[i];
    if (!args[i] && !parameter.fallback) {
      fail(ErrorKind::Type, "missing required argument '", to_text(parameter.name.get()), "'");
    }
    if (!args[i]) args.borrow(i, parameter.fallback.get());
    if ((args[i] == Py_None && parameter.optional) || is_ready(parameter.kind, args[i])) continue;
    Ref<> coerced = coerce(parameter.kind, args[i]);
    if (!coerced && op.form & Op::kOperator) return false;
    if (!coerced) refuse(parameter, args[i]);
    args.set(i, std::move(coerced));
  }
  return true;
}

Ref<> call_body(const Definition& definition, const Arguments& args) {
  if (!definition.has_rest) {
    return call_with(definition.body.get(), args.all(), definition.keyword_names.get());
  }
  const size_t rest = definition.positional_count - 1;
  SmallVector<PyObject*, 16> flat(args.all().first(rest));
  flat.append(items_of(args[rest]));
  flat.append(args.all().subspan(rest + 1));
  return call_with(definition.body.get(), flat, definition.keyword_names.get());
}

}  // namespace tp
