"""Seeded programs of views, writes, indexing and backward passes, run here and on PyTorch."""

import random
import warnings

import pytest
import torch
from oracle import assert_same

import tensorplay as tp

RAMP = """def ramp(*shape):
    return (fw.arange(fw.Size(shape).numel()) % 7).double().view(shape) / 8 + 0.25"""


class Program:
    """Grows a line at a time, choosing by what the tensors look like on PyTorch."""

    def __init__(self, seed):
        self.random, self.lines, self.names = random.Random(seed), [], []
        self.pick = self.random.choice
        self.theirs, self.ours = {"fw": torch}, {"fw": tp}
        self.run(RAMP)
        self.run("x, w = ramp(3, 4, 2).requires_grad_(), (ramp() * 3).requires_grad_()")
        self.define("x * w")
        self.define(self.pick(["ramp(4, 3)", "ramp(2, 3).t().clone()", "x.permute(2, 0, 1) * 2"]))

    def run_theirs(self, line):
        for name in self.theirs.keys() & self.names:
            _ = self.theirs[name].grad_fn  # PyTorch mistakes a stale view for a leaf until then
        exec(line, self.theirs)

    def run(self, line):
        """False, with nothing done here, if PyTorch refuses the line."""
        self.lines.append(line)
        try:
            self.run_theirs(line)
        except (RuntimeError, IndexError):
            # A refused line may have made its first write, so PyTorch's side starts again.
            self.lines[-1], self.theirs = f"# {line}", {"fw": torch}
            for earlier in self.lines:
                self.run_theirs(earlier)
            return False
        exec(line, self.ours)
        return True

    def define(self, expression):
        name = f"t{len(self.names)}"
        if self.run(f"{name} = {expression}"):
            self.names.append(name)

    def any_tensor(self):
        name = self.pick(self.names)
        return name, self.theirs[name]

    def positions(self, size):
        """Without repeats, as the order of writes to one place is not defined."""
        chosen = self.random.sample(range(size), self.random.randint(min(size, 1), size))
        return f"fw.tensor({[each - size * self.pick([0, 1]) for each in chosen]}, dtype=fw.int64)"

    def index(self, shape, advanced):
        parts, special = [], self.random.randrange(len(shape) or 1)
        for dim, size in enumerate(shape[: self.random.randint(special + 1, len(shape) or 1)]):
            mask = f"fw.tensor({[self.random.random() < 0.7 for _ in range(size)]}, dtype=fw.bool)"
            plain = [":", "1:", ":-1", "::2", "None, :", *["0", "-1"] * bool(size)]
            parts.append(
                self.pick([self.positions(size), mask] if advanced and dim == special else plain)
            )
        return ", ".join(parts) or self.pick(["...", "None"])

    def view(self):
        name, tensor = self.any_tensor()
        a, b = (self.random.randrange(tensor.ndim or 1) for _ in range(2))
        order = self.random.sample(range(tensor.ndim), tensor.ndim)
        views = [f"[{self.index(tensor.shape, False)}]"] * 4 + [f".permute({order})"]
        views += [f".transpose({a}, {b})", f".unsqueeze({a})", ".squeeze()", ".view(-1)"]
        views += [".reshape(-1)", ".reshape(2, -1)", f".diagonal(0, {a}, {b})", ".contiguous()"]
        views += [f".unfold({a}, 2, 2)", f".movedim({a}, {b})", f".narrow({a}, 1, 1)", ".flatten()"]
        self.define(name + self.pick(views))

    def compute(self):
        (name, tensor), (other, _) = self.any_tensor(), self.any_tensor()
        self.define(self.pick([
            f"{name}[{self.index(tensor.shape, True)}].contiguous()",  # as ours always is
            f"{name} + {other}.sum()",
            f"{name}.expand(2, *{name}.shape).sum(0)",
            f"{name}.clone().sin() * w",
            f"{name}.clone(memory_format=fw.contiguous_format)",
            f"{name}.detach().clone()",
            f"{name}.flip(0) - 1",
            f"fw.stack([{name}, {name}]).contiguous()",
        ]))  # fmt: skip

    def write(self):
        (name, tensor), (other, _) = self.any_tensor(), self.any_tensor()
        # Values are fresh tensors, so that no write spoils what the backward pass needs.
        fresh = ["w * 1", f"{other}.sum().cos()", f"{name}.clone().cos()", "ramp()"]
        value, scalar = self.pick(fresh), self.pick([*fresh[:2], "0.5"])
        place = f"{name}[{self.index(tensor.shape, self.pick([False, True]))}]"
        self.run(self.pick([
            f"{name}.mul_({value})",
            f"{name}.add_({value}, alpha=2)",
            f"{name}.copy_({value})",
            f"{name}.fill_({scalar})",
            f"{name}.zero_()",
            f"{name}.sin_()",
            f"{name}.masked_fill_(ramp(*{name}.shape) > 0.5, {scalar})",
            f"{name}.index_fill_(0, {self.positions(len(tensor) if tensor.ndim else 1)}, 2)",
            f"{place} = {scalar}",
            f"{place} = {place}.clone().cos()",
            f"{place} *= {scalar}",
        ]))  # fmt: skip

    def reshape_in_place(self):
        name, _ = self.any_tensor()
        self.run(name + self.pick([".unsqueeze_(0)", ".squeeze_()", ".transpose_(0, -1)"]))

    def compare(self, line):
        if self.run(f"result = {line}"):
            assert_same(self.ours["result"], self.theirs["result"], 100)

    def differentiate(self):
        terms = [f"({name} * ramp(*{name}.shape)).sin().sum()" for name in self.names]
        chosen = self.random.sample(terms, self.random.randint(1, len(terms)))
        self.run(f"loss = {' + '.join(chosen)} + (x * w).sum()")
        if self.pick([False, True]):
            return self.compare("loss.backward(retain_graph=True), x.grad, w.grad")
        self.compare("fw.autograd.grad(loss, (x, w), create_graph=True)")
        self.compare("fw.autograd.grad(sum(g.square().sum() for g in result), (x, w), None, True)")

    def grow(self, steps):
        kinds = [self.view, self.compute, self.write, self.reshape_in_place, self.differentiate]
        for step in self.random.choices(kinds, [8, 3, 8, 1, 0.5], k=steps):
            step()
        self.compare(f"[{', '.join(self.names)}]")
        self.compare(f"[each.requires_grad for each in [{', '.join(self.names)}]]")
        self.differentiate()


def check_programs(seeds, steps):
    lines = []
    for seed in seeds:
        program = Program(seed)
        try:
            with warnings.catch_warnings(action="ignore"):
                program.grow(steps)
        except Exception as error:
            error.add_note("\n".join([f"# seed {seed}", *program.lines]))
            raise
        lines += program.lines
    refused = sum(line.startswith("#") for line in lines)
    assert refused < len(lines) / 5


@pytest.mark.parametrize("batch", range(4))
def test_random_programs_match_pytorch(batch):
    check_programs(range(batch, 300, 4), 16)


@pytest.mark.slow
def test_many_long_random_programs_match_pytorch():
    check_programs(range(300, 3300), 40)


def test_a_write_to_an_empty_view_past_the_end_of_a_reshaped_base():
    base, weight = tp.ones(2, 3), tp.ones((), requires_grad=True)
    empty = base.flatten()[None][1:, 1:]
    base.squeeze_()
    empty.copy_(weight * 1)
    base.sum().backward()
    assert weight.grad == 0
