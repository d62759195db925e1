// One direction of one recurrent layer.
#include "cpu/simd/recurrence.h"

namespace tp::cpu::TP_ISA::recurrence {
namespace {

// Each step leaves its states in the next step's rows of `hiddens` and `cells`.
template <class T>
struct Forward : Pass {
  using V = Vec<T>;
  const Layer& layer;
  const Weights<T> weights;
  const Array<T> first_hidden, first_cell, b_ih, b_hh;
  T *output, *last_hidden, *last_cell, *hiddens, *cells, *gates;

  Forward(const Layer& layer, const Call& call)
      : layer(layer),
        weights(layer, layer.w_hh.transposed(), layer.width, layer.gates),
        first_hidden("hidden", call[1], layer.batch * layer.width),
        first_cell("cell", call[2], layer.batch * layer.width),
        b_ih("b_ih", call[5], layer.gates * layer.width),
        b_hh("b_hh", call[6], layer.gates * layer.width) {
    const i64 width = layer.width, all = layer.rows * width, last = layer.batch * width;
    output = output_of<T>(call, 0, all), last_hidden = output_of<T>(call, 1, last);
    last_cell = output_of<T>(call, 2, last), hiddens = output_of<T>(call, 3, all);
    cells = output_of<T>(call, 4, all), gates = output_of<T>(call, 5, all * layer.slots);
  }

  void compute() const {
    const i64 width = layer.width, columns = layer.gates * width;
    const Workspace bias(columns * sizeof(T));
    copy_or_clear(bias.as<T>(), b_ih.data(), columns);
    // A GRU's candidate takes its recurrent term, bias and all, through the reset gate.
    const i64 merged = !b_hh.data() ? 0 : layer.mode == Mode::Gru ? 2 * width : columns;
    for (i64 j = 0; j < merged; ++j) bias.as<T>()[j] += b_hh.data()[j];
    gemm<T>({layer.rows, columns, layer.features, layer.input, layer.w_ih.transposed(), gates,
             layer.slots * width, bias.as<T>()});
    run_all(layer, layer.reverse, kPanelWidth<T>, sizeof(T));
  }

  void run(const Share& share, Step, Step step, Step after) const override {
    const i64 width = layer.width, stride = layer.slots * width;
    const i64 rows = share.rows_of(step), units = share.unit_end - share.unit;
    if (rows > 0) add_recurrent_terms(share, step.first + share.row, rows);
    for (i64 row = share.row; row < share.row + rows; ++row) {
      const i64 at = (step.first + row) * width + share.unit;
      const bool goes_on = row < after.size;
      const i64 next = (goes_on ? after.first + row : row) * width + share.unit;
      T* next_cell = cells ? (goes_on ? cells : last_cell) + next : nullptr;
      activate(gates + (step.first + row) * stride + share.unit, at, units, next_cell);
      std::copy_n(output + at, units, (goes_on ? hiddens : last_hidden) + next);
    }
    // The sequences that begin at the next step.
    for (i64 row = std::max(share.row, step.size); row < share.row + share.rows_of(after); ++row) {
      const i64 from = row * width + share.unit, to = after.first * width + from;
      std::copy_n(first_hidden.data() + from, units, hiddens + to);
      if (cells) std::copy_n(first_cell.data() + from, units, cells + to);
    }
  }

  void add_recurrent_terms(const Share& share, i64 first, i64 rows) const {
    const i64 width = layer.width, stride = layer.slots * width;
    for (i64 gate = 0; gate < layer.gates; ++gate) {
      const bool apart = layer.mode == Mode::Gru && gate == 2;
      T* sums = gates + first * stride + (gate + apart) * width;
      for (i64 row = 0; apart && row < rows; ++row) {
        copy_or_clear(sums + row * stride + share.unit,
                      b_hh.data() ? b_hh.data() + 2 * width + share.unit : nullptr,
                      share.unit_end - share.unit);
      }
      weights.add_product(hiddens + first * width, rows, gate, share, sums, stride);
    }
  }

  // Each function has a loop of its own, whose rounds are short enough to overlap.
  [[gnu::noinline]] static void apply_sigmoid(T* line, i64 units) {
    along_line<T>(units, [=](auto place) { place.write(line, sigmoid(place.read(line))); });
  }
  [[gnu::noinline]] static void apply_tanh(T* to, const T* from, i64 units) {
    along_line<T>(units, [=](auto place) { place.write(to, tanh(place.read(from))); });
  }

  void activate(T* first, i64 at, i64 units, T* next_cell) const {
    T* out = output + at;
    if (layer.gates == 1) {
      if (layer.mode == Mode::Tanh) {
        apply_tanh(first, first, units);
      } else {
        for (i64 j = 0; j < units; ++j) first[j] = first[j] < 0 ? 0 : first[j];
      }
      return void(std::copy_n(first, units, out));
    }
    T *keep = first + layer.width, *candidate = keep + layer.width, *last = candidate + layer.width;
    apply_sigmoid(first, units), apply_sigmoid(keep, units);
    if (layer.mode == Mode::Lstm) {
      apply_tanh(candidate, candidate, units), apply_sigmoid(last, units);
      along_line<T>(units, [=, cell = cells + at](auto p) {
        p.write(next_cell, p.read(keep) * p.read(cell) + p.read(first) * p.read(candidate));
      });
      apply_tanh(out, next_cell, units);
      along_line<T>(units, [=](auto p) { p.write(out, p.read(out) * p.read(last)); });
    } else {
      along_line<T>(units, [=](auto p) {
        p.write(candidate, p.read(candidate) + p.read(first) * p.read(last));
      });
      apply_tanh(candidate, candidate, units);
      along_line<T>(units, [=, hidden = hiddens + at](auto p) {
        const V fresh = p.read(candidate);
        p.write(out, fresh + p.read(keep) * (p.read(hidden) - fresh));
      });
    }
  }
};

}  // namespace

TP_KERNEL(_recurrence) {
  return with_layer(call, [&]<class T>(const Layer& layer) { Forward<T>(layer, call).compute(); });
}

}  // namespace tp::cpu::TP_ISA::recurrence
