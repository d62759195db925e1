// Arithmetic on shapes and strides.
#pragma once

#include <optional>

#include "engine/object.h"
#include "engine/small_vector.h"

namespace tp {

using Shape = SmallVector<i64, 5>;

// From a tuple of ints.
Shape to_shape(PyObject* tuple);

// Refuses negative sizes, too many dimensions and overflow.
i64 checked_numel(Ints shape);

// How many elements lie from the first to the last, both included. Refuses overflow.
i64 checked_span(Ints shape, Ints strides);

Shape contiguous_strides(Ints shape);
bool is_contiguous(Ints shape, Ints strides);

// Whether the elements fill their span exactly once, in some order of dimensions.
bool is_dense(Ints shape, Ints strides);

// Dense strides that order the dimensions as `model` does.
Shape dense_strides_like(Ints shape, Ints model);

// Widens `shape` to take in `other`.
void broadcast_into(Shape& shape, Ints other);
bool broadcasts_to(Ints from, Ints to);

// Counts a negative dim from the end. A 0-d tensor takes 0 and -1; `extra` admits that many more.
int wrap_dim(i64 dim, Ints shape, int extra = 0);

// Replaces a -1 in `shape` by the size that gives `numel` elements.
void infer_size(Shape& shape, i64 numel);

// The strides that show the same elements, in the same order, in another shape, if there are any.
std::optional<Shape> view_strides(Ints shape, Ints strides, Ints new_shape);

}  // namespace tp
