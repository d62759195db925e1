// The derivative of one direction of one recurrent layer.
#include "cpu/simd/recurrence.h"

namespace tp::cpu::TP_ISA::recurrence {
namespace {

// Carries the states' gradients from step to step, and fills those of the two products' results,
// `to_input` and `to_hidden`, which differ only in a GRU.
template <class T>
struct Backward : Pass {
  using V = Vec<T>;
  const Layer& layer;
  const Weights<T> weights;
  const Array<T> grad_output, hiddens, cells, gates;
  const Workspace states, sides;
  T *grad_hidden, *grad_cell, *to_input, *to_hidden;
  bool wants_hidden = false;

  Backward(const Layer& layer, const Call& call)
      : layer(layer),
        weights(layer, layer.w_hh, layer.gates * layer.width, 1),
        grad_output("grad_output", call[10], layer.rows * layer.width),
        hiddens("saved_hiddens", call[13], layer.rows * layer.width),
        cells("saved_cells", call[14], layer.rows * layer.width),
        gates("saved_gates", call[15], layer.rows * layer.width * layer.slots),
        states(2 * layer.batch * layer.width * sizeof(T)),
        sides((layer.mode == Mode::Gru ? 6 : layer.gates) * layer.rows * layer.width * sizeof(T)) {
    const i64 count = layer.batch * layer.width;
    if (layer.mode == Mode::Lstm && !cells.data()) fail(ErrorKind::Runtime, "expected saved_cells");
    grad_hidden = states.as<T>(), grad_cell = grad_hidden + count;
    copy_or_clear(grad_hidden, Array<T>("grad_hidden", call[11], count).data(), count);
    copy_or_clear(grad_cell, Array<T>("grad_cell", call[12], count).data(), count);
    to_input = sides.as<T>();
    to_hidden = to_input + (layer.mode == Mode::Gru ? 3 * layer.rows * layer.width : 0);
    wants_hidden = !call.outs[1].is_none();
  }

  void compute(const Call& call) const {
    run_all(layer, !layer.reverse, kPanelWidth<T>, sizeof(T));
    const i64 rows = layer.rows, width = layer.width, columns = layer.gates * width;
    const auto multiply = [&](int index, i64 m, i64 n, i64 k, const Matrix& a, const Matrix& b) {
      if (T* out = output_of<T>(call, index, m * n)) gemm<T>({m, n, k, a, b, out, n});
    };
    const auto hand_over = [&](int index, const T* from, i64 count) {
      if (T* out = output_of<T>(call, index, count)) std::copy_n(from, count, out);
    };
    const Matrix input_side = row_major(to_input, columns);
    const Matrix hidden_side = row_major(to_hidden, columns);
    hand_over(1, grad_hidden, layer.batch * width), hand_over(2, grad_cell, layer.batch * width);
    multiply(0, rows, layer.features, columns, input_side, layer.w_ih);
    multiply(3, columns, layer.features, rows, input_side.transposed(), layer.input);
    multiply(4, columns, width, rows, hidden_side.transposed(), row_major(hiddens.data(), width));
    const Workspace ones(rows * sizeof(T));
    std::fill_n(ones.as<T>(), rows, 1);
    multiply(5, 1, columns, rows, row_major(ones.as<T>(), rows), input_side);
    if (to_input == to_hidden && !call.outs[5].is_none()) {
      return hand_over(6, call.out(5).as<T>(), columns);
    }
    multiply(6, 1, columns, rows, row_major(ones.as<T>(), rows), hidden_side);
  }

  void run(const Share& share, Step before, Step step, Step) const override {
    const i64 width = layer.width, columns = layer.gates * width;
    if (const i64 rows = share.rows_of(before); rows > 0 && (step.size || wants_hidden)) {
      weights.add_product(to_hidden + (before.first + share.row) * columns, rows, 0, share,
                          grad_hidden + share.row * width, width);
    }
    for (i64 row = share.row; row < share.row + share.rows_of(step); ++row) {
      differentiate(step.first + row, row * width + share.unit, share.unit,
                    share.unit_end - share.unit);
    }
  }

  void differentiate(i64 row, i64 state, i64 unit, i64 units) const {
    const i64 width = layer.width, at = row * width + unit;
    const T* gate = gates.data() + row * width * layer.slots + unit;
    const T* incoming = grad_output.data() ? grad_output.data() + at : nullptr;
    T *carried = grad_hidden + state, *to = to_input + row * width * layer.gates + unit;
    const auto grad_at = [=](auto p) {
      return incoming ? p.read(carried) + p.read(incoming) : p.read(carried);
    };
    if (layer.mode == Mode::Lstm) {
      along_line<T>(units, [=, cell = cells.data() + at, carried_cell = grad_cell + state](auto p) {
        const V admit = p.read(gate), keep = p.read(gate + width), old = p.read(cell);
        const V candidate = p.read(gate + 2 * width), emit = p.read(gate + 3 * width);
        const V squashed = tanh(keep * old + admit * candidate), grad = grad_at(p) * emit;
        const V inner = p.read(carried_cell) + grad * (1 - squashed * squashed);
        p.write(to, inner * candidate * admit * (1 - admit));
        p.write(to + width, inner * old * keep * (1 - keep));
        p.write(to + 2 * width, inner * admit * (1 - candidate * candidate));
        p.write(to + 3 * width, grad * squashed * (1 - emit));
        p.write(carried_cell, inner * keep), p.write(carried, V{});
      });
    } else if (layer.mode == Mode::Gru) {
      T* also = to + (to_hidden - to_input);
      along_line<T>(units, [=, hidden = hiddens.data() + at](auto p) {
        const V reset = p.read(gate), keep = p.read(gate + width), grad = grad_at(p);
        const V candidate = p.read(gate + 2 * width), recalled = p.read(gate + 3 * width);
        const V inner = grad * (1 - keep) * (1 - candidate * candidate);
        const V to_reset = inner * recalled * reset * (1 - reset);
        const V to_keep = grad * (p.read(hidden) - candidate) * keep * (1 - keep);
        p.write(to, to_reset), p.write(to + width, to_keep), p.write(to + 2 * width, inner);
        p.write(also, to_reset), p.write(also + width, to_keep);
        p.write(also + 2 * width, inner * reset), p.write(carried, grad * keep);
      });
    } else {
      along_line<T>(units, [=, is_tanh = layer.mode == Mode::Tanh](auto p) {
        const V out = p.read(gate), grad = grad_at(p);
        p.write(to, is_tanh ? grad * (1 - out * out) : out <= 0 ? V{} : grad);
        p.write(carried, V{});
      });
    }
  }
};

}  // namespace

TP_KERNEL(_recurrence_backward) {
  return with_layer(call,
                    [&]<class T>(const Layer& layer) { Backward<T>(layer, call).compute(call); });
}

}  // namespace tp::cpu::TP_ISA::recurrence
