"""A device written in Python, and how plugins are found and refused."""

import subprocess
import sys
import textwrap
import types
from collections import Counter

import numpy as np
import pytest
from oracle import assert_same

import tensorplay as tp
from tensorplay import _fallback
from tensorplay.plugins import Backend, hookimpl, register

launches = Counter()


class Toy(Backend):
    name = "toy"

    def device_count(self):
        return 2

    def allocate(self, index, nbytes):
        return bytearray(nbytes)

    def copy_to_device(self, handle, offset, source):
        handle[offset : offset + len(source)] = source

    def copy_to_host(self, target, handle, offset):
        target[:] = handle[offset : offset + len(target)]


def array(tensor):
    if not isinstance(tensor, tp.Tensor):
        return tensor
    size, dtype = tensor.element_size(), str(tensor.dtype).rpartition(".")[2]
    strides = [stride * size for stride in tensor.stride()]
    return np.ndarray(
        tensor.shape,
        dtype,
        tensor.untyped_storage().handle,
        tensor.storage_offset() * size,
        strides,
    )


def kernel(name, compute):
    def run(out, *args):
        if out.dtype is tp.float64:
            return NotImplemented
        launches[name] += 1
        array(out)[...] = compute(*map(array, args))

    return run


class ToyPlugin:
    @hookimpl
    def tensorplay_backends(self):
        return [Toy()]

    @hookimpl
    def tensorplay_kernels(self):
        formulas = {
            "add": lambda a, b, alpha: a + alpha * b,
            "mul": np.multiply,
            "tanh": np.tanh,
            "_bmm": np.matmul,
            "sum": lambda x, dim, keepdim, dtype: x.sum(dim, keepdims=True),
        }
        return {"toy": {name: kernel(name, compute) for name, compute in formulas.items()}}


@pytest.fixture(scope="module", autouse=True)
def toy():
    if "toy" not in tp._devices.backends:
        register(ToyPlugin())


def train(device):
    tp.manual_seed(0)
    layers = (
        tp.nn.Linear(4, 8),
        tp.nn.Tanh(),
        tp.nn.LayerNorm(8),
        tp.nn.Dropout(0.2),
        tp.nn.Linear(8, 3),
    )
    model = tp.nn.Sequential(*layers).to(device)
    optimizer = tp.optim.AdamW(model.parameters(), lr=0.01)
    x, y = tp.randn(16, 4, device=device), tp.randint(3, (16,), device=device)
    for _ in range(5):
        optimizer.zero_grad()
        tp.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return list(model.parameters())


def test_training_follows_the_cpu():
    launches.clear()
    parameters = train("toy")
    assert {each.device for each in parameters} == {tp.device("toy:0")}
    assert_same(parameters, train("cpu"), 20)
    assert set(launches) == {"add", "mul", "tanh", "_bmm", "sum"}


def test_a_declined_op_runs_on_the_host_and_is_counted():
    before = _fallback.host_trips["toy", "tanh"]
    x = tp.arange(3, dtype=tp.float64)
    assert_same(x.to("toy").tanh(), x.tanh())
    assert _fallback.host_trips["toy", "tanh"] == before + 1


def test_a_strided_write_keeps_the_elements_between():
    x = tp.arange(6.0, device="toy:1")
    x[::2] = tp.tensor([7, 8, 9])
    x[1::4].exp_().log_()
    assert x.to("toy:0").tolist() == pytest.approx([7, 1, 8, 3, 9, 5])


def test_devices_do_not_mix():
    x = tp.ones(2, device="toy:0")
    with pytest.raises(RuntimeError, match=r"add\(\).*toy:0 and toy:1"):
        x + tp.ones(2, device="toy:1")
    with pytest.raises(RuntimeError, match="no device toy:2"):
        x.to("toy:2")
    assert (x * tp.tensor(3)).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("hook", "answer", "message"),
    [
        ("tensorplay_backends", [Toy()], "already a device type named 'toy'"),
        ("tensorplay_kernels", {"toy": {"tahn": print}}, "'tahn', which is not a primitive"),
        ("tensorplay_kernels", {"gpu": {}}, "unknown device type 'gpu'"),
        ("tensorplay_kernel", {}, "unknown hook 'tensorplay_kernel'"),
    ],
)
def test_a_faulty_plugin_is_refused(hook, answer, message):
    plugin = types.ModuleType("faulty")
    setattr(plugin, hook, hookimpl(lambda: answer))
    with pytest.raises(Exception, match=message):
        register(plugin)


def test_installed_plugins_load_and_a_broken_one_is_skipped(tmp_path):
    info = tmp_path / "demo-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: demo\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tensorplay]\nbroken = no_such_module\ndemo = demo\n")
    source = """
        from tensorplay.plugins import hookimpl

        @hookimpl
        def tensorplay_kernels():
            return {"cpu": {"cos": lambda out, x: out.fill_(7) if len(x) == 2 else NotImplemented}}
    """
    (tmp_path / "demo.py").write_text(textwrap.dedent(source))
    program = (
        "import tensorplay as t; print(t.zeros(2).cos(), t.zeros(1).cos(), *t.plugins.failures())"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "tensor([7., 7.]) tensor([1.]) broken\n"
    assert "plugin 'broken' was skipped" in done.stderr
