"""Uses libraries written for PyTorch, and prints each one's results as a line of JSON."""

import json
import traceback

import torch
from torch import nn


def with_gradients(output, *inputs):
    return [output, *torch.autograd.grad((output * torch.randn_like(output)).sum(), inputs)]


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def train_step(model, optimizer):
    optimizer.zero_grad()
    x = torch.randn(16, 4)
    nn.functional.mse_loss(model(x), x.flip(1)).backward()
    optimizer.step()


def use_einops():
    import einops
    from einops.layers.torch import EinMix, Rearrange, Reduce

    x = torch.randn(2, 3, 4, 6, requires_grad=True)
    model = nn.Sequential(
        Rearrange("b c h (w p) -> b (h w) (c p)", p=2),
        EinMix("b t c -> b t d", weight_shape="c d", bias_shape="d", c=6, d=5),
        Reduce("b t d -> b d", "max"),
    )
    packed, shapes = einops.pack([x, x[:, :, 0]], "b * w")
    return [
        *with_gradients(torch.jit.script(model)(x), x),
        *(einops.reduce(x, "b c h w -> c b", how) for how in ("min", "mean", "prod", "sum")),
        einops.repeat(x, "b c h w -> b (r c) w h", r=2),
        einops.einsum(x, x, "b c h w, b d h w -> b c d"),
        *einops.unpack(packed, shapes, "b * w"),
        einops.asnumpy(x).tolist(),
    ]


def use_entmax():
    import entmax

    x = torch.randn(5, 9, requires_grad=True)
    alpha = torch.tensor(1.3, requires_grad=True)
    targets = torch.randint(9, (5,))
    results = with_gradients(entmax.entmax_bisect(x, alpha), x, alpha)
    for output in (entmax.sparsemax(x), entmax.entmax15(x, k=2), entmax.normmax_bisect(x)):
        results += with_gradients(output, x)
    for loss in (entmax.SparsemaxLoss(), entmax.Entmax15Loss(), entmax.EntmaxBisectLoss()):
        results += with_gradients(loss(x, targets), x)
    return results


def use_lion_pytorch():
    from lion_pytorch import Lion, cautious_lion, foreach

    model = network()
    for kind in (Lion, foreach.Lion, cautious_lion.Lion):
        optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1)
        for _ in range(4):
            train_step(model, optimizer)
            optimizer.load_state_dict(optimizer.state_dict())
    return list(model.parameters())


def use_pytorch_warmup():
    import pytorch_warmup

    model, rates = network(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, betas=(0.9, 0.7))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=12)
    warmup = pytorch_warmup.UntunedLinearWarmup(optimizer)
    for _ in range(12):
        train_step(model, optimizer)
        with warmup.dampening():
            scheduler.step()
        rates.append(optimizer.param_groups[0]["lr"])
    return [rates, *model.parameters()]


def use_rotary_embedding_torch():
    from rotary_embedding_torch import RotaryEmbedding, apply_rotary_emb

    q, k = (torch.randn(1, 2, 6, 16, requires_grad=True) for _ in range(2))
    learned = RotaryEmbedding(8, learned_freq=True)
    axial = RotaryEmbedding(8, freqs_for="pixel").get_axial_freqs(2, 6)
    return [
        RotaryEmbedding(8).rotate_queries_or_keys(q, offset=3),
        *RotaryEmbedding(16, use_xpos=True).rotate_queries_and_keys(q, k),
        *with_gradients(learned.rotate_queries_or_keys(q), q, learned.freqs),
        apply_rotary_emb(axial, k),
    ]


def use_torch_ema():
    from torch_ema import ExponentialMovingAverage

    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    average = ExponentialMovingAverage(model.parameters(), decay=0.9)
    for _ in range(5):
        train_step(model, optimizer)
        average.update()
    average.load_state_dict(average.state_dict())
    with average.average_parameters():
        averaged = model(torch.ones(4))
    return [averaged, model(torch.ones(4))]


def use_torchdiffeq():
    from torchdiffeq import odeint, odeint_adjoint, odeint_event

    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network().double()

        def forward(self, t, y):
            return self.net(y) - t * y

    field, times = Field(), torch.linspace(0, 1, 3).double()
    start = torch.randn(2, 4, dtype=torch.float64, requires_grad=True)
    results = with_gradients(odeint_adjoint(field, start, times), start, *field.parameters())
    for method in ("dopri5", "rk4", "implicit_adams"):
        results += with_gradients(odeint(field, start, times, method=method), start)
    return results + list(
        odeint_event(lambda t, y: -y, times[2], times[0], event_fn=lambda t, y: y - 0.5)
    )


def use_torchinfo():
    from torchinfo import summary

    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(2), nn.LazyLinear(5), nn.LSTM(5, 6)
    )
    columns = ("input_size", "output_size", "num_params", "kernel_size", "mult_adds", "trainable")
    return [str(summary(model, (2, 3, 64, 64), col_names=columns, verbose=0))]


def plain(value):
    return [str(value.dtype), value.tolist()] if torch.is_tensor(value) else [None, value]


if __name__ == "__main__":
    for name, use in list(globals().items()):
        if name.startswith("use_"):
            torch.manual_seed(0)
            try:
                results = [plain(value) for value in use()]
            except Exception:  # so that one library's failure does not hide the others'
                results = traceback.format_exc()
            print(json.dumps([name.removeprefix("use_"), results]))
