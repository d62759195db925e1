"""Random samplers: their distributions, their agreement with PyTorch, and their state."""

import copy
import math
import pickle
import random

import numpy as np
import pytest
import torch
from oracle import assert_same
from scipy import special, stats

import tensorplay as tp
import tensorplay.nn.functional as F

COUNT = 20000
#: The chance that a right sampler fails one test, were the seed not fixed.
LEVEL = 1e-4


def full(value):
    return tp.full((COUNT,), float(value))


CONTINUOUS = {
    "rand": (lambda: tp.rand(COUNT), stats.uniform()),
    "uniform_": (lambda: full(0).double().uniform_(-2, 5), stats.uniform(-2, 7)),
    "randn": (lambda: tp.randn(COUNT), stats.norm()),
    "complex randn": (lambda: tp.randn(COUNT, dtype=tp.cfloat).imag, stats.norm(0, 0.5**0.5)),
    "strided normal_": (lambda: full(0)[::2].normal_(1, 3), stats.norm(1, 3)),
    "normal": (lambda: tp.normal(full(-1), full(2)), stats.norm(-1, 2)),
    "exponential_": (lambda: full(0).exponential_(4), stats.expon(0, 0.25)),
    "cauchy_": (lambda: full(0).cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal_": (lambda: full(0).log_normal_(1, 0.5), stats.lognorm(0.5, 0, math.e)),
    "small gamma": (lambda: tp._standard_gamma(full(0.2)), stats.gamma(0.2)),
    "large gamma": (lambda: tp._standard_gamma(full(40)), stats.gamma(40)),
    "dirichlet": (
        lambda: tp._sample_dirichlet(tp.tensor([0.5, 1, 3]).expand(COUNT, 3))[:, 0],
        stats.beta(0.5, 4),
    ),
    "rrelu": (lambda: F.rrelu(full(-1), 0.2, 0.5, True), stats.uniform(-0.5, 0.3)),
}
WEIGHTS = [0.1, 0.2, 0.3, 0.4]
BY_WEIGHT = stats.rv_discrete(values=(range(4), WEIGHTS))


def weight_rows():
    return tp.tensor(WEIGHTS).expand(COUNT, 4)


DISCRETE = {
    "randint": (lambda: tp.randint(-3, 8, (COUNT,)), stats.randint(-3, 8)),
    "randint_like": (lambda: tp.randint_like(full(0), 7), stats.randint(0, 7)),
    "wide random_": (lambda: full(0).long().random_(3 << 40) >> 38, stats.randint(0, 12)),
    "randperm": (
        lambda: tp.stack([tp.randperm(5) for _ in range(2000)])[:, 3],
        stats.randint(0, 5),
    ),
    "bernoulli_": (lambda: full(0).bernoulli_(0.3), stats.bernoulli(0.3)),
    "bernoulli": (lambda: tp.bernoulli(full(0.9)), stats.bernoulli(0.9)),
    "dropout": (lambda: F.dropout(full(0.75), 0.25).round(), stats.bernoulli(0.75)),
    "geometric_": (lambda: full(0).geometric_(0.2), stats.geom(0.2)),
    "small poisson": (lambda: tp.poisson(full(3)), stats.poisson(3)),
    "large poisson": (lambda: tp.poisson(full(500)), stats.poisson(500)),
    "small binomial": (lambda: tp.binomial(full(12), full(0.3)), stats.binom(12, 0.3)),
    "large binomial": (lambda: tp.binomial(full(900), full(0.8)), stats.binom(900, 0.8)),
    "with replacement": (lambda: tp.tensor(WEIGHTS).multinomial(COUNT, True), BY_WEIGHT),
    "without replacement": (lambda: weight_rows().multinomial(2)[:, 0], BY_WEIGHT),
    "gumbel_softmax": (lambda: F.gumbel_softmax(weight_rows().log()).argmax(1), BY_WEIGHT),
}


@pytest.fixture(autouse=True)
def seeded():
    tp.manual_seed(0)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_samplers_follow_their_law(name):
    sample, law = CONTINUOUS[name]
    values = sample().double().numpy()
    assert stats.kstest(values, law.cdf).pvalue > LEVEL
    assert stats.spearmanr(values[1:], values[:-1]).pvalue > LEVEL


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_samplers_follow_their_law(name):
    sample, law = DISCRETE[name]
    values = sample().double().numpy()
    assert (law.pmf(values) > 0).all()
    edges = np.unique(law.ppf(np.linspace(0.01, 0.99, 30)))[:-1]
    seen = np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)
    assert stats.chisquare(seen, np.diff([0, *law.cdf(edges), 1]) * len(values)).pvalue > LEVEL


def test_alpha_dropout_keeps_mean_and_variance():
    result = F.alpha_dropout(tp.randn(10 * COUNT), 0.3, True)
    assert abs(result.mean().item()) < 0.01 and abs(result.std().item() - 1) < 0.01


DRAWS = [
    lambda fw, n, t: fw.rand(n, dtype=t),
    lambda fw, n, t: fw.randn(n, dtype=t),
    lambda fw, n, t: fw.randn(n, dtype=fw.complex64),
    lambda fw, n, t: fw.randn(n, dtype=fw.bfloat16),
    lambda fw, n, t: fw.rand(n, dtype=fw.float16),
    lambda fw, n, t: fw.empty(n, 3, dtype=t).T.normal_(1, 2),
    lambda fw, n, t: fw.empty(n, 3, dtype=t).T.uniform_(-1, 2),
    lambda fw, n, t: fw.normal(fw.ones(n, 2, dtype=t).T, fw.rand(n, dtype=t)),
    lambda fw, n, t: fw.randint(-5, 3**n % 2**50, (n,)),
    lambda fw, n, t: fw.randint_like(fw.empty(n, dtype=t), 9),
    lambda fw, n, t: fw.empty(n, dtype=fw.int64).random_(-7, None),
    lambda fw, n, t: fw.empty(n, dtype=t).random_(),
    lambda fw, n, t: fw.randperm(n),
    lambda fw, n, t: fw.rand(n, out=fw.empty(n, dtype=t)),
    lambda fw, n, t: fw.normal(fw.ones(n, dtype=t), 2.0, out=fw.empty(n, dtype=t)),
    lambda fw, n, t: fw.empty(n, dtype=t).exponential_(2),
    lambda fw, n, t: fw.empty(n, dtype=t).cauchy_(),
    lambda fw, n, t: fw.empty(n, dtype=t).log_normal_(),
    lambda fw, n, t: fw.empty(n, dtype=t).geometric_(0.3),
    lambda fw, n, t: fw.bernoulli(fw.rand(n, dtype=t)),
    lambda fw, n, t: fw.poisson(fw.rand(n, 2, dtype=t).T * 40),
    lambda fw, n, t: fw.binomial(fw.full((n,), 60.0, dtype=t), fw.rand(n, dtype=t)),
    lambda fw, n, t: fw._standard_gamma(fw.rand(n) * 3),
    lambda fw, n, t: fw._sample_dirichlet(fw.rand(n, 3) + 0.1),
    lambda fw, n, t: fw.multinomial(fw.rand(2, n + 3, dtype=t), 3, n % 2 == 0),
    lambda fw, n, t: fw.nn.functional.dropout(fw.ones(n, 2, dtype=t).T, 0.3),
    lambda fw, n, t: fw.nn.functional.dropout2d(fw.ones(2, n, 2, 2, dtype=t)),
    lambda fw, n, t: fw.nn.functional.alpha_dropout(fw.ones(n, dtype=t), 0.2, True),
    lambda fw, n, t: fw.nn.functional.rrelu(fw.randn(n, dtype=t), training=True),
    lambda fw, n, t: fw.nn.functional.gumbel_softmax(fw.zeros(2, n + 1, dtype=t)),
]


def test_a_long_mixed_sequence_stays_in_step_with_pytorch():
    choose = random.Random(0).choice
    torch.manual_seed(0)
    for _ in range(1500):
        draw, size = choose(DRAWS), choose([0, 1, 2, 7, 15, 16, 17, 33, 700])
        dtype = choose(["float32", "float64"])
        ours, theirs = (draw(fw, size, getattr(fw, dtype)) for fw in (tp, torch))
        print(f"draw {DRAWS.index(draw)}, size {size}, {dtype}")
        assert_same(ours, theirs, 3)


@pytest.mark.parametrize("concentration", [0.05, 0.9, 1, 7, 300, 9e4, 2e5, 1e9])
def test_gamma_samples_move_as_their_quantile_does(concentration):
    shape = tp.full((50,), concentration, dtype=tp.float64, requires_grad=True)
    sample = tp._standard_gamma(shape)
    sample.sum().backward()
    x = sample.detach().numpy()
    level, step = special.gammainc(concentration, x), concentration * 1e-5
    above, below = (special.gammaincinv(concentration + d, level) for d in (step, -step))
    np.testing.assert_allclose(shape.grad.numpy(), (above - below) / (2 * step), rtol=1e-5)


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.6), (1, 1), (2, 5), (400, 3), (900, 700)])
def test_beta_samples_move_as_their_quantile_does(a, b):
    level, step = np.linspace(0.01, 0.99, 15), a * 1e-5
    x, above, below = (special.betaincinv(a + d, b, level) for d in (0, step, -step))
    slopes = tp._dirichlet_grad(*(tp.tensor(each + 0 * x) for each in (x, a, a + b)))
    np.testing.assert_allclose(slopes.numpy() * (1 - x), (above - below) / (2 * step), rtol=1e-5)


def test_dirichlet_gradients_average_to_the_slope_of_the_mean():
    alpha = tp.tensor([0.5, 1, 2.5], requires_grad=True)
    tp._sample_dirichlet(alpha.expand(COUNT, 3))[:, 0].mean().backward()
    np.testing.assert_allclose(alpha.grad.numpy(), np.array([3.5, -0.5, -0.5]) / 16, rtol=0.04)


def test_normal_and_poisson_pass_no_gradient():
    mean, std = tp.ones(3, requires_grad=True), tp.ones(2, 1, requires_grad=True)
    (tp.normal(mean, std) + tp.poisson(mean)).sum().backward()
    assert not mean.grad.any() and not std.grad.any()


def test_every_sampler_leaves_the_default_generator_alone_if_given_another():
    own, before, x = tp.Generator(), tp.get_rng_state(), tp.ones(5)
    for name in ["uniform", "normal", "exponential", "cauchy", "log_normal", "bernoulli", "random"]:
        getattr(x.clone(), f"{name}_")(generator=own)
    for name in ["rand_like", "randn_like", "bernoulli", "normal", "poisson", "_sample_dirichlet"]:
        getattr(tp, name)(x, generator=own)
    x.clone().geometric_(0.5, generator=own)
    tp.binomial(x, x / 2, own)
    tp.rrelu(-x, training=True, generator=own)
    tp.randint_like(x, 4, generator=own)
    tp.multinomial(x, 2, generator=own)
    assert tp.equal(tp.get_rng_state(), before)
    assert not tp.equal(own.get_state(), tp.Generator().get_state())


def test_a_state_moves_to_and_from_pytorch():
    tp.randn(3)  # leaves half of a pair of normals in the state
    theirs = torch.Generator().set_state(torch.tensor(tp.get_rng_state().numpy()))
    assert_same(tp.randn(4), torch.randn(4, generator=theirs))
    ours = tp.Generator().set_state(tp.tensor(theirs.get_state().numpy()))
    assert_same(tp.randn(4, generator=ours), torch.randn(4, generator=theirs))


def test_copies_of_a_generator_go_on_alone_and_a_shared_state_does_not():
    first = tp.Generator().manual_seed(-3)
    copies = first.clone_state(), copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    shared, expected = first.graphsafe_get_state(), tp.rand(4, generator=first)
    for each in copies:
        assert each.initial_seed() == 2**64 - 3
        assert tp.equal(tp.rand(4, generator=each), expected)
    assert tp.equal(shared.get_state(), first.get_state())


def test_a_broken_state_is_refused_and_the_old_one_kept():
    before = tp.get_rng_state()
    with pytest.raises(RuntimeError, match="invalid mt19937 state"):
        tp.set_rng_state(tp.zeros_like(before))
    assert tp.equal(tp.get_rng_state(), before)


def test_fork_rng_puts_the_state_back_even_after_an_error():
    before = tp.get_rng_state()
    with pytest.raises(KeyError), tp.random.fork_rng(devices=[]):
        tp.manual_seed(5)
        raise KeyError
    assert tp.equal(tp.get_rng_state(), before)
    with tp.random.fork_rng(enabled=False):
        tp.rand(1)
    assert not tp.equal(tp.get_rng_state(), before)


@pytest.fixture
def deterministic():
    tp.use_deterministic_algorithms(True)
    yield
    tp.use_deterministic_algorithms(False)


def test_the_determinism_switches_are_one_setting(deterministic):
    for number, name in enumerate(["default", "warn", "error"]):
        tp.set_deterministic_debug_mode(name)
        assert tp.get_deterministic_debug_mode() == number
        assert tp.are_deterministic_algorithms_enabled() == (number > 0)
        assert tp.is_deterministic_algorithms_warn_only_enabled() == (number == 1)
    with pytest.raises(RuntimeError, match="not 3"):
        tp.set_deterministic_debug_mode(3)
    with pytest.raises(TypeError, match="got 1"):
        tp.use_deterministic_algorithms(1)


def test_determinism_fills_unset_memory(deterministic, monkeypatch):
    x = tp.ones(2)
    for made in (tp.empty(3), tp.empty_like(x), x.new_empty(3), tp.empty_strided((2, 2), (0, 3))):
        assert made.isnan().all()
    assert tp.empty(1, dtype=tp.int16).item() == 32767 and tp.empty(1, dtype=tp.bool).item()
    assert tp.empty(1, requires_grad=True).is_leaf
    assert x.resize_(4).isnan().tolist() == [False, False, True, True]
    monkeypatch.setattr(tp.utils.deterministic, "fill_uninitialized_memory", False)
    assert tp.empty(3)._version == 0


def train():
    """Large enough that every kernel splits its work, with many repeated indices."""
    tp.manual_seed(7)
    words, bags = tp.nn.Embedding(50, 64), tp.nn.Parameter(tp.randn(50, 64))
    layer, head = tp.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), tp.nn.Linear(64, 50)
    parameters = [bags, *tp.nn.ModuleList([words, layer, head]).parameters()]
    optimizer = tp.optim.AdamW(parameters)
    for _ in range(3):
        tokens = tp.randint(1, 50, (16, 64))
        hidden = layer(words(tokens) + F.embedding_bag(tokens, bags)[:, None])
        logits = head(hidden + F.scaled_dot_product_attention(hidden, hidden, hidden))
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss += F.ctc_loss(logits.log_softmax(2).transpose(0, 1), tokens, [64] * 16, [9] * 16)
        loss += tp.cdist(hidden, hidden, 1).mean()
        optimizer.zero_grad()
        loss.backward()
        tp.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
    assert loss.isfinite()
    return [each.detach().numpy().tobytes() for each in parameters]


def test_threaded_training_repeats_bit_for_bit():
    before = tp.get_num_threads()
    tp.set_num_threads(4)
    try:
        assert train() == train() == train()
    finally:
        tp.set_num_threads(before)
