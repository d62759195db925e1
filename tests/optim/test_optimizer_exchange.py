"""The optimizers with special needs, the functional forms, and checkpoints shared with PyTorch."""

import copy
import inspect

import numpy as np
import pytest
import torch

import tensorplay as tp

NAMES = [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]


def mapped(value, change):
    if isinstance(value, tp.Tensor | torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(mapped(item, change) for item in value)
    return value


def carried_to(fw, value):
    return mapped(value, lambda tensor: fw.from_numpy(tensor.detach().numpy().copy()))


def randoms(fw, *shapes):
    rng = np.random.default_rng(0)
    return [fw.from_numpy(rng.normal(size=shape)).requires_grad_() for shape in shapes]


def train(optimizer, steps):
    parameters, losses = optimizer.param_groups[0]["params"], []

    def closure():
        optimizer.zero_grad()
        loss = sum(((p - 0.3) ** 4 + p.sin() * p.mean()).sum() for p in parameters)
        loss.backward()
        if type(optimizer).__name__ == "SparseAdam":
            for parameter in parameters:
                parameter.grad = parameter.grad.to_sparse()
        losses.append(loss.item())
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return losses + flat(parameters)


def flat(tensors):
    return [x for tensor in tensors for x in tensor.detach().reshape(-1).tolist()]


def outline(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_signatures():
    assert sorted(tp.optim.__all__) == sorted(torch.optim.__all__)
    for name in NAMES:
        assert outline(getattr(tp.optim, name)) == outline(getattr(torch.optim, name))


@pytest.mark.parametrize(("source", "target"), [(tp, torch), (torch, tp)], ids=["out", "in"])
@pytest.mark.parametrize("name", NAMES)
def test_checkpoints_cross_over(name, source, target):
    options = {"lr": 0.02} | ({"max_iter": 3, "history_size": 4} if name == "LBFGS" else {})
    first = getattr(source.optim, name)(randoms(source, (4, 3), (2, 5)), **options)
    train(first, 3)
    parameters = [p.requires_grad_() for p in carried_to(target, first.param_groups[0]["params"])]
    second = getattr(target.optim, name)(parameters)
    second.load_state_dict(carried_to(target, first.state_dict()))
    tolerance = 5e-3 if name == "Muon" else 1e-6
    assert train(second, 4) == pytest.approx(train(first, 4), rel=tolerance, abs=tolerance)


@pytest.mark.parametrize(
    "options", [{}, {"lr": 0.9, "eps": (0.1, 2.0), "d": 1.2, "weight_decay": 0.1}]
)
def test_adafactor_on_every_rank(options):
    def run(fw):
        optimizer = fw.optim.Adafactor(randoms(fw, (), (5,), (3, 4), (2, 3, 4)), **options)
        return train(optimizer, 4) + flat(v for s in optimizer.state.values() for v in s.values())

    assert run(tp) == pytest.approx(run(torch))


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 1e-3},
        {"lr": 30, "max_iter": 3, "max_eval": 20},
        {"history_size": 2},
        {"max_eval": 3, "lr": 0.01},
    ],
)
def test_lbfgs_visits_the_same_points(options, search):
    def run(fw):
        point = fw.tensor([-1.2, 1.0, 0.5], dtype=fw.float64, requires_grad=True)
        unused = fw.zeros(2, dtype=fw.complex128, requires_grad=True)
        optimizer, visited = fw.optim.LBFGS([point, unused], line_search_fn=search, **options), []

        def rosenbrock():
            optimizer.zero_grad()
            loss = (100 * (point[1:] - point[:-1] ** 2) ** 2 + (1 - point[:-1]) ** 2).sum()
            loss.backward()
            visited.extend(point.tolist())
            return loss

        losses = [optimizer.step(rosenbrock).item() for _ in range(2)]
        return [*visited, *losses, *point.tolist(), optimizer.state[point]["func_evals"]]

    assert run(tp) == pytest.approx(run(torch), rel=1e-4, abs=1e-6)


def test_line_search_backs_away_from_nan():
    point = tp.tensor([3.0], requires_grad=True)
    optimizer = tp.optim.LBFGS([point], lr=50, max_eval=99, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (point - point.log()).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert point.item() == pytest.approx(1, abs=1e-2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2, "maximize": True}),
        ("Adagrad", {"lr_decay": 0.1, "maximize": True}),
        ("SparseAdam", {"maximize": True}),
    ],
)
def test_sparse_gradients(name, options):
    def run(fw):
        (table,) = randoms(fw, (6, 3))
        optimizer = getattr(fw.optim, name)([table], lr=0.1, **options)
        for rows in ([1, 4, 1], [], [0, 4], [1]):
            optimizer.zero_grad()
            indices = fw.tensor(rows, dtype=fw.int64)
            fw.nn.functional.embedding(indices, table, sparse=True).sin().sum().backward()
            assert table.grad.is_sparse
            optimizer.step()
        return flat([table])

    assert run(tp) == pytest.approx(run(torch))


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"SGD", "LBFGS"}))
def test_a_refused_layout_changes_nothing(name):
    good, bad = randoms(tp, (2, 2), (2, 2))
    good.grad, bad.grad = tp.ones_like(good), tp.ones_like(bad).to_sparse()
    if name == "SparseAdam":
        good.grad, bad.grad = bad.grad, good.grad
    options = {"weight_decay": 0.1} if name == "Adagrad" else {}
    optimizer = getattr(tp.optim, name)([{"params": good}, {"params": bad}], **options)
    before = flat([good, bad])
    with pytest.raises(RuntimeError, match=r"(sparse|dense) gradients"):
        optimizer.step()
    assert flat([good, bad]) == before


@pytest.mark.parametrize("fw", [tp, torch], ids=["tensorplay", "torch"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"lr": -1.0}) for name in NAMES),
        ("Adadelta", {"rho": 1.1}),
        ("Adafactor", {"d": 0.5}),
        ("Adafactor", {"beta2_decay": 0.5}),
        ("Muon", {"adjust_lr_fn": "other"}),
        ("NAdam", {"betas": (1.0, 0.5)}),
        ("Rprop", {"etas": (1.0, 0.5)}),
        ("SparseAdam", {"eps": 0}),
    ],
)
def test_bad_options(fw, name, options):
    with pytest.raises(ValueError):
        getattr(fw.optim, name)(randoms(fw, (2, 2)), **options)


@pytest.mark.parametrize("name", tp.optim._functional.__all__)
def test_functional_forms(name):
    assert outline(getattr(tp.optim._functional, name)) == outline(
        getattr(torch.optim._functional, name)
    )

    def run(fw):
        function, rng = getattr(fw.optim._functional, name), np.random.default_rng(0)
        arguments = {}
        for option, kind, default in outline(function):
            if default is not inspect.Parameter.empty:
                continue
            if kind == inspect.Parameter.KEYWORD_ONLY:
                flag = option in ("maximize", "amsgrad", "centered", "nesterov")
                arguments[option] = flag or rng.uniform(0.1, 0.9)
            elif option in ("state_steps", "mus", "etas", "mu_products"):
                arguments[option] = [fw.tensor(7.0 if option == "state_steps" else 0.5)]
            else:
                arguments[option] = [fw.from_numpy(rng.uniform(0.7, 0.8, size=3))]
        if name == "sparse_adam":
            function(
                **arguments | {"grads": [arguments["grads"][0].to_sparse()], "state_steps": [7]}
            )
        else:
            function(**arguments)
        return flat(value[0] for value in arguments.values() if isinstance(value, list))

    assert run(tp) == pytest.approx(run(torch))


def test_swapping_in_parameters_and_state():
    def run(fw):
        optimizer = fw.optim.Adam(randoms(fw, (3,), (2,)))
        train(optimizer, 1)
        others = dict(zip("ab", randoms(fw, (3,), (2,)), strict=True))
        state = copy.deepcopy(optimizer.state_dict())
        state["param_groups"][0]["lr"] = 0.5
        with fw.optim.swap_in_optimizer_params_and_state(optimizer, others, state):
            inside = train(optimizer, 2)
        return inside + flat(state["state"][0].values()) + train(optimizer, 2)

    assert run(tp) == pytest.approx(run(torch))
