import copy
import functools
import inspect
import pickle
import warnings

import numpy as np
import pytest
import torch

import tensorplay as tp


class Fading:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return self.rate**step


def single(name, *args, **kwargs):
    def make(fw, optimizer, **more):
        module = fw.optim.swa_utils if name == "SWALR" else fw.optim.lr_scheduler
        return getattr(module, name)(optimizer, *args, **kwargs, **more)

    make.__name__ = name
    return make


SINGLE = [
    single("LambdaLR", [lambda step: 1 / (step + 1), Fading(0.9)]),
    single("LambdaLR", functools.partial(pow, 0.9)),
    single("MultiplicativeLR", lambda step: 0.9),
    single("StepLR", 3, 0.5),
    single("MultiStepLR", [0, 3, 3, 6]),
    single("ConstantLR", 0.5, 6),
    single("LinearLR"),
    single("LinearLR", 1.0, 0.0, 9),
    single("ExponentialLR", 0.9),
    single("PolynomialLR", 9, 2.0),
    single("CosineAnnealingLR", 4, 0.01),
    single("CosineAnnealingWarmRestarts", 4),
    single("CosineAnnealingWarmRestarts", 3, 2, 0.01),
    single("CyclicLR", 0.01, [0.2, 0.3], 3, 2),
    single("CyclicLR", 0.01, 0.2, 2, mode="triangular2", cycle_momentum=False),
    single("CyclicLR", 0.01, 0.2, 2, mode="exp_range", gamma=0.9),
    single("CyclicLR", 0.01, 0.2, 2, scale_fn=Fading(0.8), scale_mode="iterations"),
    single("OneCycleLR", [1.0, 2.0], 14),
    single("OneCycleLR", 1.0, None, 5, 3, anneal_strategy="linear", three_phase=True),
    single("SWALR", [0.01, 0.02], 8),
    single("SWALR", 0.01, 3, "linear"),
    single("SWALR", 0.01, 0),
]


def chained(fw, optimizer):
    return fw.optim.lr_scheduler.ChainedScheduler([SINGLE[i](fw, optimizer) for i in (5, 8, 10)])


def sequential(fw, optimizer):
    parts = [SINGLE[i](fw, optimizer) for i in (6, 10, 0, 12, 8)]
    return fw.optim.lr_scheduler.SequentialLR(optimizer, parts, [2, 6, 8, 11])


def plateau(**options):
    return single("ReduceLROnPlateau", patience=1, factor=0.5, **options)


ALL = [
    *SINGLE,
    chained,
    sequential,
    plateau(cooldown=2, min_lr=[0.04, 0]),
    plateau(mode="max", threshold=0.5, threshold_mode="abs", eps=0.02),
]
quiet = pytest.mark.filterwarnings("ignore::UserWarning")


def make_optimizer(fw, kind="SGD", rate=float):
    groups = [{"params": fw.ones(1, requires_grad=True), "lr": rate(lr)} for lr in (0.1, 0.5)]
    return getattr(fw.optim, kind)(groups)


def leaves(value):
    if isinstance(value, dict):
        return leaves(sorted(item for item in value.items() if item[0] != "params"))
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value.item() if hasattr(value, "item") else value]


def follow(scheduler, steps):
    seen = leaves(scheduler.get_last_lr())
    for step in range(steps):
        scheduler.optimizer.step()
        scheduler.step(*[abs(step - 3)] * hasattr(scheduler, "patience"))
        seen += leaves([scheduler.optimizer.param_groups, scheduler.state_dict()])
    return seen


def test_signatures():
    for module in ("lr_scheduler", "swa_utils"):
        ours, theirs = getattr(tp.optim, module), getattr(torch.optim, module)
        assert sorted(ours.__all__) == sorted(theirs.__all__)
        for name in ours.__all__:
            got, want = (inspect.signature(getattr(m, name)).parameters for m in (ours, theirs))
            assert [(n, p.default) for n, p in got.items()] == [
                (n, p.default) for n, p in want.items()
            ]


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize("make", ALL)
def test_rates_and_state_match(make, kind):
    got, want = (follow(make(fw, make_optimizer(fw, kind)), 14) for fw in (tp, torch))
    assert got == pytest.approx(want)


@pytest.mark.parametrize("make", ALL)
def test_a_tensor_rate_is_updated_in_place(make):
    optimizer = make_optimizer(tp, rate=tp.tensor)
    rate = optimizer.param_groups[0]["lr"]
    got, want = follow(make(tp, optimizer), 9), follow(make(tp, make_optimizer(tp)), 9)
    assert got == pytest.approx(want, abs=1e-6)
    assert optimizer.param_groups[0]["lr"] is rate


@pytest.mark.parametrize(("source", "target"), [(tp, torch), (torch, tp)], ids=["out", "in"])
@pytest.mark.parametrize("make", ALL)
def test_resuming_from_a_state_dict(make, source, target):
    first, second = (make(fw, make_optimizer(fw)) for fw in (source, target))
    follow(first, 5)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    assert follow(second, 8) == pytest.approx(follow(first, 8))


@pytest.mark.parametrize("steps", [2, 3, 5])
@pytest.mark.parametrize("make", SINGLE)
def test_resuming_from_last_epoch(make, steps):
    def run(fw):
        optimizer = make_optimizer(fw)
        follow(make(fw, optimizer), steps)
        return follow(make(fw, optimizer, last_epoch=steps), 6)

    assert run(tp) == pytest.approx(run(torch))


@quiet
@pytest.mark.parametrize("make", SINGLE)
def test_jumping_to_an_epoch(make):
    def run(fw):
        scheduler, seen = make(fw, make_optimizer(fw)), []
        for epoch in (7, None, 2.5, None, 0, 12):
            scheduler.step(epoch)
            seen += [*scheduler.get_last_lr(), scheduler.last_epoch]
        return seen

    assert run(tp) == pytest.approx(run(torch))


def test_a_callable_object_keeps_its_attributes():
    first, second = (tp.optim.lr_scheduler.LambdaLR(make_optimizer(tp), Fading(r)) for r in (2, 3))
    second.load_state_dict(first.state_dict())
    assert second.lr_lambdas[0].rate == 2


def test_a_subclass_and_the_warnings():
    def run(fw):
        class Warmup(fw.optim.lr_scheduler._LRScheduler):
            def get_lr(self):
                assert self._get_lr_called_within_step
                return [base * self._step_count + self.last_epoch for base in self.base_lrs]

        early = fw.optim.lr_scheduler.StepLR(make_optimizer(fw), 2)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            seen = follow(Warmup(make_optimizer(fw)), 3)
        with pytest.warns(UserWarning, match="before `optimizer.step"):
            early.step()
        with pytest.warns(UserWarning, match="get_last_lr"):
            early.get_lr()
        return seen

    assert run(tp) == run(torch)


@pytest.mark.parametrize("fw", [tp, torch], ids=["tensorplay", "torch"])
@pytest.mark.parametrize(
    ("make", "error"),
    [
        (single("StepLR", 2, last_epoch=3), KeyError),
        (single("LambdaLR", [abs]), ValueError),
        (single("LinearLR", 0), ValueError),
        (single("ConstantLR", 2), ValueError),
        (single("CosineAnnealingWarmRestarts", 2.5), ValueError),
        (single("CyclicLR", 0.1, 1, mode="other"), ValueError),
        (single("OneCycleLR", 0.1), ValueError),
        (single("SequentialLR", [], []), ValueError),
        (single("SWALR", 0.1, -1), ValueError),
        (plateau(mode="other"), ValueError),
        (lambda fw, optimizer: single("StepLR", 2)(fw, None), TypeError),
        (lambda fw, optimizer: follow(single("OneCycleLR", 1, 5)(fw, optimizer), 6), ValueError),
    ],
)
def test_refusals(fw, make, error):
    with pytest.raises(error):
        make(fw, make_optimizer(fw))


@pytest.mark.parametrize(
    ("option", "function", "use_buffers"),
    [
        (None, None, False),
        (None, None, True),
        ("avg_fn", "get_swa_avg_fn", True),
        ("avg_fn", "get_ema_avg_fn", True),
        ("multi_avg_fn", "get_swa_multi_avg_fn", False),
        ("multi_avg_fn", "get_ema_multi_avg_fn", True),
    ],
)
def test_averaged_model(option, function, use_buffers):
    def run(fw):
        swa, rng = fw.optim.swa_utils, np.random.default_rng(0)
        batches = [fw.from_numpy(rng.normal(size=(5, 2))) for _ in range(4)]
        model = fw.nn.Sequential(fw.nn.Linear(2, 3), fw.nn.BatchNorm1d(3)).double()
        options = {option: getattr(swa, function)(*[0.7] * ("ema" in function))} if option else {}
        average = swa.AveragedModel(model, use_buffers=use_buffers, **options)
        for batch in batches:
            for parameter in model.parameters():
                parameter.data.copy_(fw.from_numpy(rng.normal(size=tuple(parameter.shape))))
            model(batch)
            average.update_parameters(model)
        before = copy.deepcopy(average.state_dict())
        swa.update_bn([(batch, None) for batch in batches], average.eval())
        assert not average.training and average.module[1].momentum == 0.1
        tensors = [*before.values(), *average.state_dict().values(), average(batches[0])]
        return leaves([list(before), [tensor.tolist() for tensor in tensors]])

    assert run(tp) == pytest.approx(run(torch))
