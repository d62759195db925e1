import copy
import functools
import re
import runpy
from pathlib import Path

import flax
import jax
import keras
import numpy as np
import paddle
import pytest
import torch
from flax import linen, nnx
from porting_models import CASES, IMAGE, RNGS, SEQUENCE, K, Network, P, build, frameworks_of, noise
from torch import nn

from tensorplay_interop import PortError, port_weights

built_once = functools.cache(build)


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def assert_close(target, source):
    np.testing.assert_allclose(target.output(), source.output(), rtol=1e-4, atol=1e-4)


def in_torch(*layers, example=SEQUENCE, image=False):
    model = layers[0] if len(layers) == 1 else nn.Sequential(*layers)
    return Network("torch", model, example, image)


def in_keras(*layers, example=SEQUENCE, image=False):
    return Network("keras", keras.Sequential(list(layers)), example, image)


def assert_refused(source, target, reason, *args, **options):
    before = target.output()
    with pytest.raises(PortError, match=reason):
        port_weights(source.model, target.model, *args, **options)
    np.testing.assert_array_equal(target.output(), before)


@pytest.mark.parametrize(
    ("case", "framework"), [(case, name) for case in CASES for name in frameworks_of(case)]
)
def test_every_layer_ports_in_every_direction(case, framework, request):
    if case in ("LSTM", "GRU"):  # Flax would compile its loop anew for each call
        jax.config.update("jax_disable_jit", True)
        request.addfinalizer(lambda: jax.config.update("jax_disable_jit", False))
    source = build(case, framework)
    expected = source.output()
    for name in frameworks_of(case):
        target = built_once(case, name)
        # Without an example the port cannot lean on the outputs. What the target holds from the
        # last source is as good as random.
        needs_example = "linen" in (framework, name) or case == "flattened"
        port_weights(source.model, target.model, source.example if needs_example else None)
        np.testing.assert_allclose(target.output(), expected, rtol=1e-4, atol=1e-4, err_msg=name)
    np.testing.assert_array_equal(source.output(), expected)


def test_the_example_ports_a_cnn_to_three_frameworks(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/port_cnn.py"), run_name="__main__")
    found = dict(re.findall(r"(\w+) differs on new images by (\S+)", capsys.readouterr().out))
    assert list(found) == ["Paddle", "Keras", "Flax"]
    assert max(map(float, found.values())) <= 1e-4


def test_the_report_lists_every_rename_and_change():
    source, target = build("flattened", "torch"), build("flattened", "nnx")
    report = port_weights(source.model, target.model, source.example)
    assert report.max_difference == pytest.approx(np.abs(source.output() - target.output()).max())
    assert str(report).splitlines()[:-1] == [
        "0.weight -> layers.0.kernel: transposed (2, 3, 1, 0)",
        "0.bias -> layers.0.bias",
        "2.weight -> layers.2.scale: inputs reordered to put 3 channels last",
        "2.bias -> layers.2.bias: inputs reordered to put 3 channels last",
        "2.running_mean -> layers.2.mean: inputs reordered to put 3 channels last",
        "2.running_var -> layers.2.var: inputs reordered to put 3 channels last",
        "3.weight -> layers.3.kernel: transposed (1, 0); inputs reordered to put 3 channels last",
        "3.bias -> layers.3.bias",
        "left out the batch count in 2.num_batches_tracked: it changes no output",
    ]


def test_the_report_shows_gates_and_merged_biases():
    report = port_weights(nn.GRU(4, 4), in_keras(K.GRU(4)).model)
    assert report.tensors[0].changes == ("transposed (1, 0)", "gates rzn -> zrn")
    assert report.max_difference is None
    bias = port_weights(nn.LSTM(4, 4), in_keras(K.LSTM(4)).model).tensors[2]
    assert (bias.sources, bias.changes) == (("bias_ih_l0", "bias_hh_l0"), ("summed",))


@pytest.mark.parametrize("framework", frameworks_of("flattened"))
def test_differing_outputs_undo_the_port(framework):
    source = build("flattened", "torch")
    source.model.append(nn.Tanh())
    assert_refused(source, build("flattened", framework), "outputs would differ", source.example)


def test_a_failing_run_undoes_the_port():
    source, target = in_torch(nn.Linear(4, 4)), in_torch(nn.Linear(4, 4))
    before = target.output()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        port_weights(source.model, target.model, SEQUENCE, target_input=noise(2, 5))
    np.testing.assert_array_equal(target.output(), before)


def test_the_comparison_keeps_modes_and_statistics():
    source = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Dropout().eval())
    target = P.Sequential(P.BatchNorm1D(3), P.Dropout())
    port_weights(source, target, SEQUENCE)
    assert [layer.training for layer in (*source, *target)] == [True, True, False, True, True]
    assert not source[0].running_mean.any()
    assert not target[0]._mean.numpy().any()
    target = nnx.Sequential(nnx.BatchNorm(3, axis=1, **RNGS), nnx.Dropout(0.5, **RNGS))
    port_weights(source, target, SEQUENCE)
    assert not target.layers[0].use_running_average
    assert not target.layers[0].mean[...].any()


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ([K.Dense(5)], r"the weight is \(4, 4\), not \(5, 4\)"),
        ([K.Dense(4, use_bias=False)], "no place for the bias in bias"),
        ([K.Dense(4), K.Dense(2, name="head")], "the target's 'head' .* has no partner"),
        ([K.Dense(4), K.PReLU(name="act")], "'act.alpha' .tensor outside any known layer"),
        ([K.Conv1D(4, 1)], "the source's '' .linear layer.* has no partner"),
    ],
)
def test_what_cannot_be_matched_is_refused(layers, reason):
    assert_refused(in_torch(nn.Linear(4, 4)), in_keras(*layers), reason)


def test_a_missing_weight_becomes_neutral():
    source = in_torch(nn.Linear(4, 4, bias=False), nn.LayerNorm(4, elementwise_affine=False))
    target = Network("paddle", P.Sequential(P.Linear(4, 4), P.LayerNorm(4)), SEQUENCE)
    assert "(nothing) -> 1.weight: filled with 1" in str(port_weights(source.model, target.model))
    assert_close(target, source)
    assert len(port_weights(target.model, source.model, SEQUENCE).notes) == 3


def test_missing_statistics_are_refused():
    source = in_torch(nn.BatchNorm1d(3, track_running_stats=False))
    assert_refused(source, in_torch(nn.BatchNorm1d(3)), "has no running mean")


def test_a_differing_setting_is_named():
    source, target = in_torch(nn.LayerNorm(4)), in_keras(K.LayerNormalization(epsilon=0.1))
    assert_refused(source, target, "the epsilon is 1e-05 .* but 0.1", SEQUENCE)
    with pytest.warns(UserWarning, match="the epsilon is 1e-05"):
        port_weights(source.model, target.model)
    assert port_weights(source.model, target.model, SEQUENCE, tolerance=10).max_difference > 1e-3


def test_grus_that_compute_something_else_are_refused():
    source = in_torch(nn.GRU(4, 4, batch_first=True))
    assert_refused(source, in_keras(K.GRU(4, reset_after=False)), "reset_after=False")
    target = Network("nnx", nnx.RNN(nnx.GRUCell(4, 4, **RNGS)), SEQUENCE)
    assert_refused(source, target, "no place for the hidden bias of gate n")
    source.model.bias_hh_l0.data[8:] = 0
    port_weights(source.model, target.model)
    assert_close(target, source)
    source.shuffle()
    port_weights(target.model, source.model)
    assert_close(target, source)


def test_grouped_transposed_convolutions():
    source = in_torch(nn.ConvTranspose2d(4, 6, 2, groups=2), example=IMAGE)
    target = Network("paddle", P.Conv2DTranspose(4, 6, 2, groups=2), IMAGE)
    port_weights(source.model, target.model)
    assert_close(target, source)
    ungrouped = in_keras(K.Conv2DTranspose(3, 2), example=IMAGE, image=True)
    assert_refused(source, ungrouped, "numbers of groups differ")


def test_keras_depthwise_convolutions():
    source = in_keras(K.DepthwiseConv2D(2, depth_multiplier=2), example=IMAGE, image=True)
    target = in_torch(nn.Conv2d(4, 8, 2, groups=4), example=IMAGE)
    port_weights(source.model, target.model)
    assert_close(target, source)


def test_projections_and_time_major_sequences():
    source, target = nn.LSTM(4, 4, proj_size=3), P.LSTM(4, 4, proj_size=3)
    assert port_weights(source, target, SEQUENCE).max_difference < 1e-5
    target = in_keras(K.LSTM(4, return_sequences=True)).model
    report = port_weights(nn.LSTM(4, 4), target, SEQUENCE.swapaxes(0, 1))
    assert report.notes == ("the source gives 3 outputs and the target 1: compared the first 1",)


@pytest.mark.parametrize("moves", [True, False])
def test_flattening_is_settled_by_the_example_or_the_caller(moves):
    source = in_torch(nn.Conv2d(4, 3, 4), nn.Flatten(), nn.Linear(18, 2), example=IMAGE)
    middle = [] if moves else [K.Permute((3, 1, 2))]
    target = in_keras(K.Conv2D(3, 4), *middle, K.Flatten(), K.Dense(2), example=IMAGE, image=True)
    assert_refused(source, target, "pass example_input, or reorder={'2': True}")
    assert_refused(source, target, "outputs would differ", IMAGE, reorder={"2": not moves})
    assert_refused(source, target, "reorder: '0' is not", reorder={"0": True})
    for options in ({"example_input": IMAGE}, {"reorder": {"2": moves}}):
        target.shuffle()
        assert ("reordered" in str(port_weights(source.model, target.model, **options))) == moves
        assert_close(target, source)


def test_a_linear_layer_that_makes_an_image():
    code = noise(2, 5)
    layers = nn.Linear(5, 24), nn.Unflatten(1, (4, 2, 3)), nn.ConvTranspose2d(4, 2, 2)
    source = in_torch(*layers, example=code)
    target = in_keras(K.Dense(24), K.Reshape((2, 3, 4)), K.Conv2DTranspose(2, 2), example=code)
    port_weights(source.model, target.model, code)
    np.testing.assert_allclose(np.moveaxis(target.output(), -1, 1), source.output(), atol=1e-4)


class Two(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.order = sorted(names)
        for name in names:
            self.add_module(name, nn.Linear(4, 4))

    def forward(self, x):
        return self.get_submodule(self.order[1])(self.get_submodule(self.order[0])(x))


def test_names_come_before_order():
    source, same_names, others = (in_torch(Two(*names)) for names in ("ab", "ba", "yx"))
    port_weights(source.model, same_names.model)
    assert_close(same_names, source)
    assert_refused(source, others, "use names", SEQUENCE)
    assert_refused(source, others, "the target has no layer 'z'", names={"a": "z"})
    port_weights(source.model, others.model, names={"a": "x"})
    assert_close(others, source)


def test_skipped_layers_keep_their_weights():
    source, target = Two("body", "head"), in_keras(K.Dense(4), K.Dense(9, name="head")).model
    head = target.layers[1].kernel.numpy()
    assert len(port_weights(source, target, skip=["head"]).notes) == 2
    np.testing.assert_array_equal(target.layers[0].kernel.numpy(), source.body.weight.detach().T)
    np.testing.assert_array_equal(target.layers[1].kernel.numpy(), head)
    with pytest.raises(PortError, match="neither model has a layer 'tail'"):
        port_weights(source, target, skip=["head", "tail"])


def test_other_tensors_are_copied_only_where_their_layout_is_known():
    source, target = in_torch(nn.PReLU(3)), Network("paddle", P.PReLU(3), SEQUENCE)
    assert_refused(source, target, "list it in names")
    port_weights(source.model, target.model, names={"weight": "_weight"})
    assert_close(target, source)
    twin = in_torch(nn.PReLU(3))
    port_weights(source.model, twin.model)
    assert_close(twin, source)


def test_tied_weights():
    untied, tied = in_torch(Two("a", "b")), in_torch(Two("a", "b"))
    tied.model.b.weight = tied.model.a.weight
    assert_refused(untied, tied, "ties 'a.weight' and 'b.weight'")
    port_weights(tied.model, untied.model)
    assert_close(untied, tied)
    port_weights(untied.model, tied.model, SEQUENCE)
    assert tied.model.b.weight is tied.model.a.weight


def test_digits_are_lost_only_on_request():
    source, target = nn.Linear(4, 4), P.Linear(4, 4)
    target.to(dtype="bfloat16")
    with pytest.raises(PortError, match="weight from float32 to bfloat16 would change it"):
        port_weights(source, target)
    assert "cast from float32 to bfloat16" in str(port_weights(source, target, narrow=True))
    wide = copy.deepcopy(source).double()
    port_weights(target, wide)
    assert torch.equal(wide.weight, source.weight.bfloat16().double())


@pytest.mark.parametrize("framework", frameworks_of("linear"))
def test_the_target_shares_no_memory_with_the_source(framework):
    source, target = build("linear", "torch"), build("linear", framework)
    port_weights(source.model, target.model, SEQUENCE)
    before = target.output()
    source.shuffle()
    np.testing.assert_array_equal(target.output(), before)


def test_linen_needs_an_example_and_variables_that_it_can_change():
    source, target = build("linear", "torch"), build("linear", "linen")
    assert_refused(source, target, "pass example_input")
    target.model = target.model[0], flax.core.freeze(target.model[1])
    assert_refused(source, target, "unfreeze", SEQUENCE)
    port_weights(target.model, source.model, SEQUENCE)
    assert_close(source, target)


def test_linen_layers_are_found_inside_a_compiled_loop():
    source = in_torch(nn.GRU(4, 4, batch_first=True))
    target = Network("linen", linen.RNN(linen.GRUCell(4)), SEQUENCE)
    assert port_weights(source.model, target.model, SEQUENCE).max_difference < 1e-5


def test_nan_confirms_nothing():
    source, target = in_torch(nn.Linear(4, 4)), in_torch(nn.Linear(4, 4))
    assert_refused(source, target, "holds NaN", SEQUENCE * np.nan)
    assert_refused(source, target, "differ by inf", SEQUENCE, target_input=SEQUENCE * np.nan)


@pytest.mark.parametrize(
    ("target", "options", "error", "reason"),
    [
        ({}, {}, TypeError, "target_model must be .* not dict"),
        (linen.Dense(4), {}, TypeError, r"\(module, variables\) pair"),
        (keras.Sequential([K.Dense(4)]), {}, PortError, "not built"),
        (nn.Linear(4, 4, device="meta"), {}, ValueError, "'weight': .* meta device"),
        (nn.LazyLinear(4), {}, ValueError, "uninitialized"),
        (paddle.nn.Linear(4, 4), {"skip": "bias"}, TypeError, "skip must be a list"),
        (nn.Linear(4, 4), {"names": ["a"]}, TypeError, "names must be a dict"),
        (nn.Linear(4, 4), {"tolerance": np.nan}, ValueError, "tolerance must be"),
        (nn.Linear(4, 4), {"target_input": SEQUENCE}, ValueError, "needs an example_input"),
    ],
)
def test_bad_arguments(target, options, error, reason):
    with pytest.raises(error, match=reason):
        port_weights(nn.Linear(4, 4), target, **options)
