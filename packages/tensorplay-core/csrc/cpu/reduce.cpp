#include "cpu/reduce.h"

#include <cmath>

#include "cpu/allocator.h"
#include "cpu/loop_nest.h"
#include "cpu/pool.h"

namespace tp::cpu {
namespace {

// Too short to fill a vector.
constexpr i64 kShortRun = 8;
// Bounds the rounding error of a sum, which adds a whole run in the input's precision.
constexpr i64 kLongestRun = 8192, kMostLayers = 32;

// Outputs are taken in groups along the innermost kept loop, and each group's elements in blocks
// along the innermost reduced loop. In both nests operand 0 is the input, and 1 the output.
class Reduction {
 public:
  Reduction(const Call& call, const Reducer& reducer, DType via, Finish finish)
      : reducer_(reducer), input_(call[0].tensor()), out_(call.out()), via_(via), finish_(finish) {
    split_loops(call[1].ints());
    choose_blocks();
  }

  void run() const {
    const i64 threads = input_.numel < 4 * kGrain ? 1 : thread_count();
    if (threads == 1) return run_groups(0, groups_);
    // With few groups, threads share each group's elements instead.
    const i64 parts = std::min({pieces_of(2 * threads, groups_),
                                input_.numel / (2 * kGrain * groups_), length_ / kShortRun});
    if (parts <= 1) {
      const i64 grain = pieces_of(2 * kGrain, width_ * length_);
      return parallel_for(groups_, grain, [&](i64 begin, i64 end) { run_groups(begin, end); });
    }
    const auto boundary = [&](i64 part) {
      return part == parts ? length_ : length_ / parts * part;
    };
    const Buffer<Tally> tallies(groups_ * parts);
    parallel_tasks(groups_ * parts, [&](i64 task) {
      const i64 part = task / groups_;
      count(tallies[task], Cursor(kept_, task % groups_), boundary(part), boundary(part + 1));
    });
    for (i64 group = 0; group < groups_; ++group) {
      const Cursor at(kept_, group);
      for (i64 part = 1; part < parts; ++part) {
        reducer_.merge(tallies[group], tallies[part * groups_ + group], outputs_at(at),
                       boundary(part + 1) - boundary(part), boundary(part));
      }
      write(tallies[group], at);
    }
  }

 private:
  void split_loops(Ints dims) {
    size_t unmatched = dims.size();
    bool fits = out_.ndim == input_.ndim;
    for (int dim = input_.ndim - 1; fits && dim >= 0; --dim) {
      const i64 extent = input_.shape[dim], stride = input_.strides[dim] * size_of(input_.dtype);
      if (unmatched && dims[unmatched - 1] == dim) {
        --unmatched;
        fits = out_.shape[dim] == 1;
        reduced_.add({extent, {stride}});
        length_ *= extent;
      } else {
        fits = out_.shape[dim] == extent;
        kept_.add({extent, {stride, out_.strides[dim] * size_of(out_.dtype)}});
      }
    }
    if (!fits || (unmatched && input_.ndim)) {
      fail(ErrorKind::Runtime, "reducing dims ", dims, " of shape ", input_.sizes(),
           " does not give shape ", out_.sizes());
    }
    if (!length_ && finish_ == Finish::NonEmpty) {
      fail(ErrorKind::Index, "expected reduction dims ", dims,
           " to have non-zero size, but the shape is ", input_.sizes());
    }
    if (!length_) reduced_.depth = 0;
    kept_.sort();
    kept_.coalesce();
    if (!reducer_.needs_order) reduced_.sort();
    reduced_.coalesce();
    // Tiny blocks cost more than strided ones.
    if (kept_.loops[0].extent * reduced_.loops[0].extent < kShortRow) {
      std::swap(kept_.loops[0], kept_.loops[kept_.longest()]);
      if (!reducer_.needs_order) std::swap(reduced_.loops[0], reduced_.loops[reduced_.longest()]);
    }
  }

  void choose_blocks() {
    output_loop_ = kept_.loops[0];
    const i64 outputs = output_loop_.extent, run = reduced_.loops[0].extent;
    const i64 output_stride = output_loop_.strides[0], run_stride = reduced_.loops[0].strides[0];
    const bool outputs_inside = uint64_t(output_stride - 1) < uint64_t(run_stride - 1);
    by_columns_ =
        outputs_inside ? outputs >= kShortRun || outputs >= run : run < kShortRun && outputs > run;
    staged_ = input_.dtype != reducer_.input || via_ != reducer_.input ||
              (by_columns_ ? output_stride : run_stride) != size_of(reducer_.input);
    const i64 capacity = stage_capacity(input_.dtype, reducer_.input);
    const i64 most = stage_capacity(reducer_.result, out_.dtype);
    const i64 room = staged_ ? capacity : kLongestRun;
    if (outputs * run <= room && outputs <= most) {
      width_ = outputs, depth_ = run;
    } else if (by_columns_ && !staged_) {
      width_ = std::min(outputs, most), depth_ = std::min(run, kLongestRun);
    } else {
      const i64 least_depth = by_columns_ || outputs_inside ? kShortRun : room;
      width_ = std::min({outputs, most, room / std::min(run, least_depth)});
      depth_ = room / width_;
    }
    // Each call ends by combining a vector's lanes, which costs more than a short run does.
    if (reducer_.takes_layers && !by_columns_ && !staged_ && reduced_.depth > 1) {
      most_layers_ = std::min(kMostLayers, kLongestRun / run);
    }
    kept_.loops[0].extent = pieces_of(outputs, width_);
    for (i64& stride : kept_.loops[0].strides) stride *= width_;
    for (int level = 0; level < kept_.depth; ++level) groups_ *= kept_.loops[level].extent;
  }

  i64 outputs_at(const Cursor& group) const {
    return std::min(width_, output_loop_.extent - group.index[0] * width_);
  }

  void run_groups(i64 begin, i64 end) const {
    Tally tally;
    for (Cursor at(kept_, begin); begin < end; ++begin, at.advance(kept_)) {
      count(tally, at, 0, length_);
      write(tally, at);
    }
  }

  // Tallies elements [begin, end) of each output in a group.
  void count(Tally& tally, const Cursor& group, i64 begin, i64 end) const {
    const LoopNest::Loop& run = reduced_.loops[0];
    const i64 outputs = outputs_at(group);
    Stage stage;
    reducer_.start(tally, outputs);
    Cursor at(reduced_, begin);
    InterruptPace pace;
    for (i64 position = begin; position < end;) {
      const i64 length = std::min({depth_, run.extent - at.index[0], end - position});
      Tile tile{input_.data + group.offsets[0] + at.offsets[0], output_loop_.strides[0],
                run.strides[0], input_.dtype};
      i64 rows = outputs, columns = length;
      if (by_columns_) std::swap(tile.row_stride, tile.column_stride), std::swap(rows, columns);
      if (staged_) {
        const Tile dense = stage.tile(reducer_.input, columns);
        transfer_via(via_, dense, tile, rows, columns);
        tile = dense;
      }
      // Ordered reducers name elements by their place among all; the others only weigh a part.
      const i64 seen = reducer_.needs_order ? position : position - begin;
      Block block{tile.data, tile.row_stride, outputs, length, seen};
      if (most_layers_ > 1 && length == run.extent) {
        const LoopNest::Loop& next = reduced_.loops[1];
        block.layers =
            std::min({most_layers_, next.extent - at.index[1], (end - position) / length});
        block.layer_stride = next.strides[0];
        at.skip(reduced_, 1, block.layers - 1);
      }
      (by_columns_ ? reducer_.add_columns : reducer_.add_rows)(tally, block);
      position += length * block.layers;
      pace.count(length * block.layers * outputs);
      at.advance(reduced_, length);
    }
  }

  void write(Tally& tally, const Cursor& group) const {
    const i64 outputs = outputs_at(group);
    double* sums = reinterpret_cast<double*>(tally.results.bytes);
    if (finish_ == Finish::Root) {
      for (i64 i = 0; i < outputs; ++i) sums[i] = std::sqrt(sums[i]);
    } else if (finish_ == Finish::Average) {
      const double divisor = length_;
      for (i64 i = 0, end = outputs * size_of(reducer_.result) / 8; i < end; ++i)
        sums[i] /= divisor;
    }
    transfer({out_.data + group.offsets[1], 0, output_loop_.strides[1], out_.dtype},
             tally.results.tile(reducer_.result, outputs), 1, outputs);
  }

  const Reducer& reducer_;
  const View &input_, &out_;
  const DType via_;
  const Finish finish_;
  LoopNest kept_, reduced_;  // once blocks are chosen, `kept_` steps from group to group
  LoopNest::Loop output_loop_;
  i64 length_ = 1;  // elements for each output
  i64 groups_ = 1, width_, depth_, most_layers_ = 1;
  bool by_columns_, staged_;
};

}  // namespace

void reduce(const Call& call, const Reducer& reducer, DType via, Finish finish) {
  if (call.out().numel) Reduction(call, reducer, via, finish).run();
}

}  // namespace tp::cpu
