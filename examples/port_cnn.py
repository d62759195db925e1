"""Port a small CNN from PyTorch to Paddle, Keras and Flax, and check the outputs on new images.

Needs PyTorch, Paddle, TensorFlow and Flax: the extras `torch`, `paddle`, `tensorflow` and `flax`.
"""

import keras
import numpy as np
import paddle
import torch
from flax import nnx

from tensorplay_interop import convert, port_weights

TOLERANCE = 1e-4


def trained_in_pytorch() -> torch.nn.Module:
    """A few steps on noise, so that the biases and running statistics are worth porting."""
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, groups=2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16 * 6 * 6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)),
    )
    images, labels = torch.randn(32, 3, 16, 16), torch.randint(10, (32,))
    for _ in range(20):
        model.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    return model.eval()


def in_paddle() -> paddle.nn.Layer:
    nn = paddle.nn
    model = nn.Sequential(
        *(nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Conv2D(8, 16, 3, groups=2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16 * 6 * 6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)),
    )
    model.eval()
    return model


def in_keras() -> keras.Model:
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            layers.Conv2D(8, 3, padding="same"),
            layers.BatchNormalization(epsilon=1e-5),  # Keras's default is 1e-3
            layers.ReLU(),
            layers.MaxPool2D(2),
            layers.Conv2D(16, 3, groups=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(32, activation="relu"),
            layers.Dense(32, activation="relu"),
            layers.Dense(10),
        ]
    )


def in_flax() -> nnx.Module:
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Conv(3, 8, (3, 3), rngs=rngs),
        nnx.BatchNorm(8, use_running_average=True, rngs=rngs),
        lambda x: nnx.max_pool(nnx.relu(x), (2, 2), (2, 2)),
        nnx.Conv(8, 16, (3, 3), padding="VALID", feature_group_count=2, rngs=rngs),
        lambda x: nnx.relu(x).reshape(len(x), -1),
        *(nnx.Linear(16 * 6 * 6, 32, rngs=rngs), nnx.relu),
        *(nnx.Linear(32, 32, rngs=rngs), nnx.relu),
        nnx.Linear(32, 10, rngs=rngs),
    )


def main() -> None:
    torch.manual_seed(0)
    source = trained_in_pytorch()
    example, images = torch.randn(2, 4, 3, 16, 16)
    expected = convert(source(images), "numpy")
    channels_last = images.permute(0, 2, 3, 1)
    for name, target, batch in (
        ("Paddle", in_paddle(), convert(images, "paddle")),
        ("Keras", in_keras(), convert(channels_last, "numpy")),
        ("Flax", in_flax(), convert(channels_last, "flax")),
    ):
        print(f"PyTorch -> {name}\n{port_weights(source, target, example, tolerance=TOLERANCE)}")
        difference = np.abs(convert(target(batch), "numpy") - expected).max()
        print(f"{name} differs on new images by {difference:.1e}\n")
        if not difference <= TOLERANCE:
            raise SystemExit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
