// The driver of every reduction. It hands a reducer dense blocks of one type, and does the
// iteration, casting and threading itself.
#pragma once

#include "cpu/tile.h"

namespace tp::cpu {

// The running state of a row of outputs, as two arrays whose types the reducer chooses.
struct Tally {
  Stage results, extras;
};

// For each of `outputs` outputs, the `length` elements that follow the `seen` already counted.
struct Block {
  const char* data;
  i64 stride;  // in bytes, between dense runs
  i64 outputs, length, seen;
  // A reducer that `takes_layers` may be given several such blocks of rows, evenly apart.
  i64 layers = 1, layer_stride = 0;
};

struct Reducer {
  DType input, result;
  bool needs_order;  // elements must come in row-major order
  bool takes_layers;
  void (*start)(Tally& tally, i64 outputs);
  void (*add_rows)(Tally& tally, const Block& block);     // a run holds one output's elements
  void (*add_columns)(Tally& tally, const Block& block);  // a run holds one element of each output
  // `later` has counted the `length` elements that follow tally's `seen`.
  void (*merge)(Tally& tally, const Tally& later, i64 outputs, i64 length, i64 seen);
};

enum class Finish {
  Plain,
  Average,   // divides by the number of elements; the results are doubles or pairs of them
  Root,      // takes the square root; the results are doubles
  NonEmpty,  // there is no result without an element
};

// Reduces call[0] over the dims call[1]. Its elements are first rounded or wrapped to `via`.
void reduce(const Call& call, const Reducer& reducer, DType via, Finish finish);

}  // namespace tp::cpu
