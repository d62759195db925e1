// The tensor. It is the Python object itself.
//
// Invariants:
// - Its elements lie inside its storage, unless the storage has shrunk since (see `data`).
// - Views and detached aliases share one version counter, which each in-place write advances.
// - A view refers to its root `base`, never to another view, and `step` says how to remake it from
//   that base. Its grad_fn is valid for `linked_version` and is rebuilt when the version moves on.
#pragma once

#include <memory>

#include "engine/geometry.h"
#include "engine/storage.h"
#include "kernel/call.h"

namespace tp {

struct Node;
struct ViewStep;

// Where a gradient goes: one output of a graph node.
struct Edge {
  Ref<Node> node;
  int index = 0;
};

struct Tensor {
  PyObject_HEAD static inline PyTypeObject* type;

  Ref<Storage> storage;
  Shape shape, strides;
  i64 offset = 0;
  i64 numel = 1;
  DType dtype = DType::Float32;
  bool contiguous = true;

  bool requires_grad = false;
  bool retains_grad = false;
  bool is_inference = false;
  bool viewed_without_grad = false;
  Edge history;                 // no node for a leaf
  Node* accumulator = nullptr;  // a leaf's node, for as long as a graph holds it
  Ref<Tensor> grad;
  Ref<> hooks;                        // a leaf's; the others' are on their node
  std::shared_ptr<i64> version_cell;  // made on first need

  Ref<Tensor> base;
  std::shared_ptr<const ViewStep> step;
  i64 linked_version = 0;
  uint32_t layout_changes = 0;  // a view cannot be replayed on a base that has changed layout
  uint32_t linked_layout = 0;

  // A tensor with a handler has no data of its own: ops on it go to the handler.
  Ref<> handler, payload;
  i64 level = 0;

  PyObject* dict = nullptr;
  PyObject* weak_references = nullptr;

  int ndim() const { return int(shape.size()); }
  Device& device() const { return *storage->device; }
  i64 version() const { return version_cell ? *version_cell : 0; }
  const std::shared_ptr<i64>& shared_version() {
    return version_cell ? version_cell : version_cell = std::make_shared<i64>(0);
  }
  bool is_dense() const { return contiguous || tp::is_dense(shape, strides); }

  // Call after changing the shape or strides.
  void update_layout() {
    numel = checked_numel(shape);
    contiguous = is_contiguous(shape, strides);
  }
  void check_bounds() const;

  // The first element, in host memory. Throws if there is none to read.
  char* data() const {
    if (!storage->block.data || storage->has_shrunk) check_addressable();
    return storage->block.data + offset * size_of(dtype);
  }
  View view() const {
    return {data(), shape.data(), strides.data(), numel, ndim(), dtype, contiguous};
  }

 private:
  void check_addressable() const;
};

// A tensor with no storage yet.
Ref<Tensor> blank_tensor(PyTypeObject* type = Tensor::type);

Ref<Tensor> empty_tensor(Ints shape, DType dtype, Device& device);
Ref<Tensor> empty_tensor(Ints shape, Ints strides, DType dtype, Device& device);

// Dense, with its dimensions in the same order in memory as `model`'s.
Ref<Tensor> empty_like(const Tensor& model, DType dtype, Device& device);

// Makes `target` show the same elements as `source`, leaving its history and version alone.
void share_data(Tensor& target, const Tensor& source);

// The same elements and version counter, with no history.
Ref<Tensor> detached(Tensor& source, PyTypeObject* type = Tensor::type);

enum class Overlap { None, Same, Partial, Possible };
Overlap overlap_of(const Tensor& a, const Tensor& b);

// Throws unless the tensor may be written in place.
void check_writable(const Tensor& tensor);
bool repeats_elements(const Tensor& tensor);

}  // namespace tp
