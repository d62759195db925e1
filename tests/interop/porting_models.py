"""The same networks in each framework, and ways to fill and run them without `port_weights`."""

import jax
import keras
import numpy as np
import paddle
import torch
from flax import linen, nnx

import tensorplay as tp

FRAMEWORKS = ("torch", "tensorplay", "paddle", "keras", "nnx", "linen")
RANDOM = np.random.default_rng(0)
K, P, RNGS = keras.layers, paddle.nn, {"rngs": nnx.Rngs(0)}


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def weights_like(name, old):
    values = noise(*old.shape) / 2
    return np.abs(values) + 0.5 if "var" in name else values


class Network:
    """A model with random weights. It takes and gives arrays with their channels first."""

    def __init__(self, framework, model, example, image=False):
        self.framework, self.model = framework, model
        self.channels_last = image and framework in ("keras", "nnx", "linen")
        self.example = np.moveaxis(example, 1, -1) if self.channels_last else example
        if framework == "linen":
            shapes = jax.eval_shape(model.init, jax.random.key(0), self.example)
            self.model = model, shapes
        elif framework == "keras":
            model(self.example)
        elif framework != "nnx":
            model.eval()
        self.shuffle()

    def shuffle(self):
        def refill(tree):
            fill = lambda path, old: jax.device_put(weights_like(jax.tree_util.keystr(path), old))
            return jax.tree_util.tree_map_with_path(fill, tree)

        if self.framework == "linen":
            self.model = self.model[0], refill(self.model[1])
        elif self.framework == "nnx":
            nnx.update(self.model, refill(nnx.state(self.model, nnx.Any(nnx.Param, nnx.BatchStat))))
        elif self.framework == "keras":
            for weight in self.model.weights:
                weight.assign(weights_like(weight.name, weight))
        elif self.framework == "paddle":
            for name, weight in self.model.named_parameters():
                weight.set_value(weights_like(name, weight))
        else:
            api = torch if self.framework == "torch" else tp
            for name, weight in self.model.state_dict().items():
                if weight.is_floating_point():
                    weight.copy_(api.from_numpy(weights_like(name, weight)))

    def output(self):
        example = self.example
        if self.framework == "linen":
            result = self.model[0].apply(self.model[1], example)
        else:
            makers = {"torch": torch.tensor, "tensorplay": tp.tensor, "paddle": paddle.to_tensor}
            result = self.model(makers.get(self.framework, np.asarray)(example))
        result = result[0] if isinstance(result, tuple) else result
        array = np.array(result.detach().numpy() if hasattr(result, "detach") else result)
        return np.moveaxis(array, -1, 1) if self.channels_last and array.ndim > 2 else array


def chain(*layers):
    return linen.Sequential(list(layers))


def flatten(x):
    return x.reshape(len(x), -1)


def both_ways(api, cell):
    return api.Bidirectional(api.RNN(cell()), api.RNN(cell()))


IMAGE, SEQUENCE = noise(2, 4, 5, 6), noise(2, 3, 4)
# An example, whether it is an image, and a builder for PyTorch's API, Paddle, Keras, nnx and linen.
# Weights are square wherever they can be, so that a missing transposition still fits.
CASES = {
    "linear": (
        *(SEQUENCE, False),
        lambda nn: nn.Linear(4, 4),
        lambda: P.Linear(4, 4),
        lambda: K.Dense(4),
        lambda: nnx.Linear(4, 4, **RNGS),
        lambda: linen.Dense(4),
    ),
    "embedding": (
        *(np.array([[0, 3, 1]], np.int32), False),
        lambda nn: nn.Embedding(4, 4),
        lambda: P.Embedding(4, 4),
        lambda: K.Embedding(4, 4),
        lambda: nnx.Embed(4, 4, **RNGS),
        lambda: linen.Embed(4, 4),
    ),
    "conv1d": (
        *(noise(2, 4, 7), True),
        lambda nn: nn.Conv1d(4, 4, 4),
        lambda: P.Conv1D(4, 4, 4),
        lambda: K.Conv1D(4, 4),
        lambda: nnx.Conv(4, 4, 4, padding="VALID", **RNGS),
        lambda: linen.Conv(4, 4, padding="VALID"),
    ),
    "conv3d": (
        *(noise(1, 2, 3, 4, 5), True),
        lambda nn: nn.Conv3d(2, 2, 2),
        lambda: P.Conv3D(2, 2, 2),
        lambda: K.Conv3D(2, 2),
        lambda: nnx.Conv(2, 2, (2, 2, 2), padding="VALID", **RNGS),
        lambda: linen.Conv(2, (2, 2, 2), padding="VALID"),
    ),
    "grouped": (
        *(IMAGE, True),
        lambda nn: nn.Conv2d(4, 6, 2, groups=2),
        lambda: P.Conv2D(4, 6, 2, groups=2),
        lambda: K.Conv2D(6, 2, groups=2),
        lambda: nnx.Conv(4, 6, (2, 2), padding="VALID", feature_group_count=2, **RNGS),
        lambda: linen.Conv(6, (2, 2), padding="VALID", feature_group_count=2),
    ),
    "separable": (
        *(IMAGE, True),
        lambda nn: nn.Sequential(nn.Conv2d(4, 8, 2, groups=4, bias=False), nn.Conv2d(8, 3, 1)),
        lambda: P.Sequential(P.Conv2D(4, 8, 2, groups=4, bias_attr=False), P.Conv2D(8, 3, 1)),
        lambda: K.SeparableConv2D(3, 2, depth_multiplier=2),
        lambda: nnx.Sequential(
            nnx.Conv(4, 8, (2, 2), padding="VALID", feature_group_count=4, use_bias=False, **RNGS),
            nnx.Conv(8, 3, (1, 1), **RNGS),
        ),
        lambda: chain(
            linen.Conv(8, (2, 2), padding="VALID", feature_group_count=4, use_bias=False),
            linen.Conv(3, (1, 1)),
        ),
    ),
    "transposed": (
        *(IMAGE, True),
        lambda nn: nn.ConvTranspose2d(4, 3, 3, 2),
        lambda: P.Conv2DTranspose(4, 3, 3, 2),
        lambda: K.Conv2DTranspose(3, 3, 2),
        lambda: nnx.ConvTranspose(4, 3, (3, 3), 2, padding="VALID", **RNGS),
        lambda: linen.ConvTranspose(3, (3, 3), (2, 2), padding="VALID", transpose_kernel=True),
    ),
    "image norms": (
        *(IMAGE, True),
        lambda nn: nn.Sequential(
            nn.InstanceNorm2d(4, affine=True), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)
        ),
        lambda: P.Sequential(P.InstanceNorm2D(4), P.BatchNorm2D(4), P.GroupNorm(2, 4)),
        lambda: keras.Sequential(
            [
                K.GroupNormalization(-1, epsilon=1e-5),
                K.BatchNormalization(epsilon=1e-5),
                K.GroupNormalization(2, epsilon=1e-5),
            ]
        ),
        lambda: nnx.Sequential(
            nnx.InstanceNorm(4, epsilon=1e-5, **RNGS),
            nnx.BatchNorm(4, use_running_average=True, **RNGS),
            nnx.GroupNorm(4, 2, epsilon=1e-5, **RNGS),
        ),
        lambda: chain(
            linen.InstanceNorm(epsilon=1e-5),
            linen.BatchNorm(use_running_average=True),
            linen.GroupNorm(2, epsilon=1e-5),
        ),
    ),
    "layer norm": (
        *(SEQUENCE, False),
        lambda nn: nn.LayerNorm((3, 4)),
        lambda: P.LayerNorm((3, 4)),
        lambda: K.LayerNormalization((1, 2), epsilon=1e-5),
        None,
        lambda: linen.LayerNorm(1e-5, reduction_axes=(1, 2), feature_axes=(1, 2)),
    ),
    "RMS and layer norm": (
        *(SEQUENCE, False),
        lambda nn: nn.Sequential(nn.RMSNorm(4, 1e-6), nn.LayerNorm(4, 1e-6)),
        None,
        lambda: keras.Sequential([K.RMSNormalization(), K.LayerNormalization(epsilon=1e-6)]),
        lambda: nnx.Sequential(nnx.RMSNorm(4, **RNGS), nnx.LayerNorm(4, **RNGS)),
        lambda: chain(linen.RMSNorm(), linen.LayerNorm()),
    ),
    "LSTM": (
        *(SEQUENCE, False),
        lambda nn: nn.LSTM(4, 4, 2, batch_first=True),
        lambda: P.LSTM(4, 4, 2),
        lambda: keras.Sequential([K.LSTM(4, return_sequences=True) for _ in range(2)]),
        lambda: nnx.Sequential(
            nnx.RNN(nnx.LSTMCell(4, 4, **RNGS)), nnx.RNN(nnx.OptimizedLSTMCell(4, 4, **RNGS))
        ),
        lambda: chain(linen.RNN(linen.OptimizedLSTMCell(4)), linen.RNN(linen.LSTMCell(4))),
    ),
    # nnx's GRU lacks a bias that the others have, so it has a test of its own.
    "GRU": (
        *(SEQUENCE, False),
        lambda nn: nn.GRU(4, 4, batch_first=True, bidirectional=True),
        lambda: P.GRU(4, 4, direction="bidirect"),
        lambda: K.Bidirectional(K.GRU(4, return_sequences=True)),
        None,
        lambda: both_ways(linen, lambda: linen.GRUCell(4)),
    ),
    "flattened": (
        *(IMAGE, True),
        lambda nn: nn.Sequential(
            nn.Conv2d(4, 3, 4), nn.Flatten(), nn.BatchNorm1d(18), nn.Linear(18, 2)
        ),
        lambda: P.Sequential(P.Conv2D(4, 3, 4), P.Flatten(), P.BatchNorm1D(18), P.Linear(18, 2)),
        lambda: keras.Sequential(
            [K.Conv2D(3, 4), K.Flatten(), K.BatchNormalization(epsilon=1e-5), K.Dense(2)]
        ),
        lambda: nnx.Sequential(
            nnx.Conv(4, 3, (4, 4), padding="VALID", **RNGS),
            flatten,
            nnx.BatchNorm(18, use_running_average=True, **RNGS),
            nnx.Linear(18, 2, **RNGS),
        ),
        lambda: chain(
            linen.Conv(3, (4, 4), padding="VALID"),
            flatten,
            linen.BatchNorm(use_running_average=True),
            linen.Dense(2),
        ),
    ),
}


def frameworks_of(case):
    builders = CASES[case][2:]
    return [name for name, make in zip(FRAMEWORKS, builders[:1] + builders, strict=True) if make]


def build(case, framework):
    example, image, like_torch, *others = CASES[case]
    if framework in ("torch", "tensorplay"):
        model = like_torch(torch.nn if framework == "torch" else tp.nn)
    else:
        model = others[FRAMEWORKS.index(framework) - 2]()
    return Network(framework, model, example, image)
