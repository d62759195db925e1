"""Continue a prompt with a pretrained GPT-2, by default distilgpt2, using a key-value cache.

Needs huggingface_hub and tokenizers. The first run downloads 350 MB.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorplay as tp
from tensorplay import Tensor, nn
from tensorplay.nn import functional as F

# What this script computes. A checkpoint that asks for anything else is refused.
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Cache:
    """The keys and values that one layer has computed so far."""

    def __init__(self, heads: int, capacity: int, head_width: int, dtype: tp.dtype) -> None:
        self.keys = tp.empty(1, heads, capacity, head_width, dtype=dtype)
        self.values = tp.empty_like(self.keys)
        self.length = 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store new positions, and return all of them."""
        start, self.length = self.length, self.length + keys.shape[2]
        self.keys[:, :, start : self.length] = keys
        self.values[:, :, start : self.length] = values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.c_attn = nn.Linear(width, 3 * width, device="meta")
        self.c_proj = nn.Linear(width, width, device="meta")

    def forward(self, x: Tensor, cache: Cache) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.c_attn(x).split(width, 2)
        )
        k, v = cache.extend(k, v)
        # Each new position sees the cached ones and itself; a single one needs no mask.
        visible = None
        if length > 1:
            visible = tp.ones(length, cache.length, dtype=tp.bool).tril(cache.length - length)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        return self.c_proj(mixed.transpose(1, 2).reshape(batch, length, width))


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.c_fc = nn.Linear(width, hidden, device="meta")
        self.c_proj = nn.Linear(hidden, width, device="meta")

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        self.ln_1 = nn.LayerNorm(width, eps, device="meta")
        self.attn = Attention(width, config["n_head"])
        self.ln_2 = nn.LayerNorm(width, eps, device="meta")
        self.mlp = MLP(width, config.get("n_inner") or 4 * width)

    def forward(self, x: Tensor, cache: Cache) -> Tensor:
        x = x + self.attn(self.ln_1(x), cache)
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    """GPT-2, with the checkpoint's names. It has no weights until `load` assigns them."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        width = config["n_embd"]
        self.wte = nn.Embedding(config["vocab_size"], width, device="meta")
        self.wpe = nn.Embedding(config["n_positions"], width, device="meta")
        self.h = nn.ModuleList(Block(config) for _ in range(config["n_layer"]))
        self.ln_f = nn.LayerNorm(width, config["layer_norm_epsilon"], device="meta")

    def new_caches(self, capacity: int) -> list[Cache]:
        heads, dtype = self.config["n_head"], self.wte.weight.dtype
        return [Cache(heads, capacity, self.config["n_embd"] // heads, dtype) for _ in self.h]

    def forward(self, tokens: Tensor, caches: list[Cache]) -> Tensor:
        """The logits of the token after `tokens`, which follow those in `caches`."""
        start = caches[0].length
        x = self.wte(tokens) + self.wpe.weight[start : start + tokens.shape[1]]
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, cache)
        return F.linear(self.ln_f(x[:, -1]), self.wte.weight)


def fetch(model: str, name: str) -> str:
    """The path of one of a model's files, in a local folder or from the Hugging Face Hub."""
    if not Path(model).is_dir():
        return hf_hub_download(model, name)
    if not Path(model, name).is_file():
        raise FileNotFoundError(f"the folder has no {name}")
    return str(Path(model, name))


def load(name: str, dtype: tp.dtype = tp.float32) -> tuple[GPT2, Tokenizer]:
    config = json.loads(Path(fetch(name, "config.json")).read_bytes())
    for setting, supported in ARCHITECTURE.items():
        if config.get(setting, supported) != supported:
            raise ValueError(f"its {setting} is {config[setting]!r}, and not {supported!r}")
    model = GPT2(config)
    saved = tp.load(name if Path(name).is_dir() else fetch(name, "model.safetensors"))
    prefix = "transformer." if "transformer.wte.weight" in saved else ""
    weights = {}
    for key in model.state_dict():
        weight = saved.pop(prefix + key).to(dtype)
        # The checkpoint holds each Linear's matrix as (inputs, outputs).
        transposed = isinstance(model.get_submodule(key.rpartition(".")[0]), nn.Linear)
        weights[key] = weight.t().contiguous() if transposed else weight
    model.load_state_dict(weights, assign=True)
    tokenizer = Tokenizer.from_file(fetch(name, "tokenizer.json"))
    # From version 1 of the library, only a compiled tokenizer encodes.
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return model.requires_grad_(False).eval(), tokenizer


def generate(model: GPT2, prompt: list[int], count: int, temperature: float = 0) -> Iterator[int]:
    """Yield up to `count` tokens after `prompt`; the likeliest ones if `temperature` is zero."""
    caches = model.new_caches(len(prompt) + count)
    fresh = prompt
    for _ in range(count):
        logits = model(tp.tensor([fresh]), caches)[0]
        if temperature:
            chances = F.softmax((logits - logits.max()).double() / temperature, -1)
            token = int(tp.multinomial(chances, 1))
        else:
            token = int(logits.argmax())
        if token == model.config.get("eos_token_id"):
            return
        yield token
        fresh = [token]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="In the early days of computing,")
    parser.add_argument("--tokens", type=int, default=30, help="how many; default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0, for greedy")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens must be at least 1, but got {args.tokens}")
    if not 0 <= args.temperature < math.inf:
        parser.error(f"--temperature must be finite and at least 0, but got {args.temperature}")
    if not 0 <= args.seed < 2**64:
        parser.error(f"--seed must be from 0 to 2**64 - 1, but got {args.seed}")
    if not args.prompt:
        parser.error("the prompt is empty")
    try:
        model, tokenizer = load(args.model, getattr(tp, args.dtype))
    except KeyError as error:
        parser.error(f"cannot load {args.model}: it has no {error}")
    except Exception as error:  # the three libraries share no narrower base
        parser.error(f"cannot load {args.model}: {error}")
    prompt = tokenizer.encode(args.prompt).ids
    if len(prompt) + args.tokens > (limit := model.config["n_positions"]):
        parser.error(
            f"the prompt's {len(prompt)} tokens and --tokens {args.tokens} "
            f"exceed the model's {limit} positions"
        )

    tp.manual_seed(args.seed)
    start = time.perf_counter()
    tokens = list(generate(model, prompt, args.tokens, args.temperature))
    seconds = time.perf_counter() - start
    print(tokenizer.decode(prompt + tokens))
    print(f"{len(tokens)} tokens, {len(tokens) / seconds:.1f} a second", file=sys.stderr)


if __name__ == "__main__":
    main()
