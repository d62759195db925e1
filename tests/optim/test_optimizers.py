import copy
import importlib
import pickle

import numpy as np
import pytest
import torch

import tensorplay as tp

CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.01, "amsgrad": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.3, "maximize": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True, "foreach": True}),
    ("AdamW", {"lr": 0.1}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3, "amsgrad": True, "maximize": True}),
]
RULE_CASES = [
    ("Adadelta", {"rho": 0.8, "weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.3}),
    ("Adamax", {"betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.1}),
    ("ASGD", {"lambd": 0.1, "t0": 2, "weight_decay": 0.1}),
    ("NAdam", {"weight_decay": 0.1, "momentum_decay": 0.1}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("RAdam", {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("RMSprop", {"weight_decay": 0.1}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True}),
    ("Rprop", {"etas": (0.4, 1.5), "step_sizes": (0.01, 0.2)}),
]
CASES += RULE_CASES
both = pytest.mark.parametrize("fw", [tp, torch], ids=["tensorplay", "torch"])


def make_parameters(fw, dtype="float32"):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(2, *shape)) for shape in [(4, 3), (37,), ()]]
    values = [a[0] + 1j * a[1] if "complex" in dtype else a[0] for a in arrays]
    return [fw.nn.Parameter(fw.tensor(v.tolist(), dtype=getattr(fw, dtype))) for v in values]


def train(optimizer, parameters, steps=8):
    for step in range(steps):
        optimizer.zero_grad()
        # The last parameter joins late, so its state is a step behind the others'.
        sum(((p * p - 0.5).abs() ** 2).sum() for p in parameters[: 2 + step]).div(9).backward()
        optimizer.step()


def assert_same(got, want):
    if isinstance(want, (torch.Tensor, tp.Tensor)):
        assert str(got.dtype).split(".")[1] == str(want.dtype).split(".")[1]
        np.testing.assert_allclose(got.tolist(), want.tolist(), rtol=1e-4, atol=1e-6)
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, (list, tuple)):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert got == want


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_updates_and_state_match(name, options, dtype):
    def run(fw):
        parameters = make_parameters(fw, dtype)
        groups = [{"params": parameters[0], "lr": 0.05}, {"params": parameters[1:]}]
        optimizer = getattr(fw.optim, name)(groups, **options)
        train(optimizer, parameters)
        return parameters, optimizer.state_dict(), repr(optimizer)

    assert_same(run(tp), run(torch))


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_tensor_learning_rate_and_closure(name):
    def run(fw):
        parameter, rate = make_parameters(fw)[0], fw.tensor(0.1)
        optimizer = getattr(fw.optim, name)([parameter], lr=rate)

        def closure():
            optimizer.zero_grad(set_to_none=False)
            loss = (parameter * parameter).sum()
            loss.backward()
            return loss

        with fw.no_grad():
            first = optimizer.step(closure)
        rate.mul_(0.5)
        return first, optimizer.step(closure), parameter, fw.is_grad_enabled()

    assert_same(run(tp), run(torch))


@pytest.mark.parametrize(("name", "options"), [("SGD", {"weight_decay": 0.3}), CASES[4], CASES[7]])
def test_differentiable_step(name, options):
    def run(fw):
        start = make_parameters(fw, "float64")[0]
        parameter = start.clone()
        optimizer = getattr(fw.optim, name)([parameter], differentiable=True, **options)
        parameter.grad = start.sin()
        optimizer.step()
        return parameter, fw.autograd.grad((parameter * parameter).sum(), start)

    assert_same(run(tp), run(torch))


@pytest.mark.parametrize(("name", "options"), [CASES[1], CASES[2], CASES[4], CASES[7], *RULE_CASES])
def test_several_differentiable_steps_match_finite_differences(name, options):
    # ASGD keeps its rate in float32, which cannot show a small difference.
    nudge = 1e-3 if name == "ASGD" else 1e-6

    def final_loss(rate):
        parameter = make_parameters(tp, "float64")[0].clone()
        settings = options | {"lr": rate, "differentiable": True}
        optimizer = getattr(tp.optim, name)([parameter], **settings)
        for _ in range(3):
            parameter.grad = parameter.clone().sin()
            optimizer.step()
        return (parameter * parameter).sum()

    rate = tp.tensor(0.1, dtype=tp.float64, requires_grad=True)
    (slope,) = tp.autograd.grad(final_loss(rate), rate)
    estimate = (final_loss(0.1 + nudge) - final_loss(0.1 - nudge)) / (2 * nudge)
    assert slope.item() == pytest.approx(estimate.item(), rel=1e-5)


@pytest.mark.parametrize(("name", "options"), [CASES[1], CASES[4], CASES[7], *RULE_CASES])
def test_resuming_repeats_the_run(name, options):
    parameters = make_parameters(tp)
    optimizer = getattr(tp.optim, name)(parameters, **options)
    train(optimizer, parameters)
    twins = copy.deepcopy(parameters)
    loaded = getattr(tp.optim, name)(twins)
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    runs = [(loaded, twins), pickle.loads(pickle.dumps((optimizer, parameters)))]
    train(optimizer, parameters)
    for resumed, its_parameters in runs:
        train(resumed, its_parameters)
        assert [p.tolist() for p in its_parameters] == [p.tolist() for p in parameters]


@both
def test_loading_casts_state_and_accepts_old_checkpoints(fw):
    parameters = make_parameters(fw)
    source = fw.optim.Adam(parameters, lr=0.5)
    train(source, parameters, 2)
    saved = copy.deepcopy(source.state_dict())
    saved["state"][0]["step"] = 2
    del saved["param_groups"][0]["maximize"]
    wide = make_parameters(fw, "float64")
    target = fw.optim.AdamW(zip("abc", wide, strict=True))
    target.load_state_dict(saved)
    train(target, wide, 1)
    state, group = target.state[wide[0]], target.param_groups[0]
    assert (state["exp_avg"].dtype, state["step"].item()) == (fw.float64, 3)
    assert (group["lr"], group["param_names"]) == (0.5, ["a", "b", "c"])
    assert group["decoupled_weight_decay"]
    with pytest.raises(ValueError, match="parameter group"):
        fw.optim.Adam(wide[:2]).load_state_dict(saved)


def test_hooks_on_a_third_party_optimizer():
    def run(fw):
        module = importlib.import_module(f"{fw.__name__}.optim.optimizer")

        class SignDescent(fw.optim.Optimizer):
            def __init__(self, params, lr=module.required):
                super().__init__(params, {"lr": lr})

            @fw.no_grad()
            def step(self, scale=1):
                for group in self.param_groups:
                    for p in group["params"]:
                        self.state[p]["signs"] = [p.sign()]
                        p.sub_(p.sign() * group["lr"] * scale)

        parameters, log = make_parameters(fw), []
        with pytest.raises(ValueError, match="required"):
            SignDescent(parameters)
        optimizer = SignDescent([{"params": parameters, "lr": 0.1}])
        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"scale": 2}))
        optimizer.register_step_post_hook(lambda _, args, kwargs: log.append((len(args), kwargs)))
        with (
            module.register_optimizer_step_pre_hook(lambda *_: log.append("global pre")),
            module.register_optimizer_step_post_hook(lambda *_: log.append("global post")),
        ):
            optimizer.step()
        optimizer.step()
        optimizer.register_state_dict_pre_hook(lambda _: log.append("saving"))
        optimizer.register_state_dict_post_hook(lambda _, state: state | {"extra": 1})
        optimizer.register_load_state_dict_pre_hook(lambda _, state: log.append(state.pop("extra")))
        optimizer.register_load_state_dict_post_hook(lambda _: log.append("loaded"))
        optimizer.register_load_state_dict_post_hook(lambda _: log.append("first"), prepend=True)
        saved = optimizer.state_dict()
        optimizer.load_state_dict(saved)
        return parameters, log, saved, optimizer.state_dict()

    assert_same(run(tp), run(torch))


def test_hooks_run_once_when_step_calls_its_base():
    class Wrapped(tp.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    tp.optim.SGD(make_parameters(tp))
    optimizer, calls = Wrapped(make_parameters(tp)), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.step()
    assert calls == [1]


@both
def test_bad_parameters(fw):
    a, b, _ = make_parameters(fw)
    for error, params in [
        (TypeError, a),
        (TypeError, [1.0]),
        (TypeError, [{"params": {a, b}}]),
        (ValueError, []),
        (ValueError, [a * 2]),
        (ValueError, [{"params": a}, {"params": [b, a]}]),
        (ValueError, [("a", a), b]),
        (ValueError, [{"params": [("a", a)]}, {"params": [b]}]),
    ]:
        with pytest.raises(error):
            fw.optim.SGD(params)
    with pytest.warns(UserWarning, match="duplicate parameters"):
        fw.optim.SGD([a, a])


@both
def test_bad_options(fw):
    for error, name, options in [
        (ValueError, "SGD", {"lr": -1}),
        (ValueError, "SGD", {"lr": fw.ones(2)}),
        (ValueError, "SGD", {"momentum": -1}),
        (ValueError, "SGD", {"nesterov": True}),
        (ValueError, "Adam", {"lr": float("nan")}),
        (ValueError, "Adam", {"betas": (0.9, 1.0)}),
        (ValueError, "Adam", {"eps": -1}),
        (ValueError, "AdamW", {"weight_decay": -1}),
        (RuntimeError, "AdamW", {"fused": True, "foreach": True}),
    ]:
        with pytest.raises(error):
            getattr(fw.optim, name)(make_parameters(fw), **options)
    parameters = make_parameters(fw)
    with pytest.raises(AssertionError, match="capturable"):
        train(fw.optim.Adam(parameters, capturable=True), parameters)
