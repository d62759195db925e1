"""Train a small character-level GPT, then print a sample of its writing.

By default it learns from the help topics that ship with Python, in about a minute on two cores.
With --checkpoint it saves as it goes, and the same command later continues the run, bit for bit.
"""

import argparse
import codecs
import hashlib
import math
import pickle
import sys
import time
import unicodedata
from pathlib import Path
from typing import Any

from tqdm import tqdm

import tensorplay as tp
from tensorplay import Tensor, nn
from tensorplay.nn import functional as F

CONTEXT, WIDTH, HEADS, DEPTH = 64, 128, 4, 3
BATCH, LEARNING_RATE = 16, 4e-3
REPORTS, VALIDATION_WINDOWS = 5, 64
# A tenth of the text is held out, and that must fill one window and its next character.
SHORTEST_TEXT = 10 * (CONTEXT + 1)
LARGEST_FILE = 100_000_000
# UTF-32 comes first because its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class Block(nn.Module):
    """Causal self-attention and an MLP, each added to its input."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            part.view(batch, length, HEADS, -1).transpose(1, 2)
            for part in self.qkv(self.norm(x)).split(WIDTH, 2)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, WIDTH))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Gives, at every position, the logits of the next character."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Parameter(tp.empty(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))
        nn.init.normal_(self.characters.weight, std=0.1)
        nn.init.normal_(self.positions, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.characters(tokens) + self.positions[: tokens.shape[1]]
        return self.head(self.blocks(x))


def python_help() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def read_text(path: Path, encoding: str | None) -> str:
    """The text of a file, with plain newlines. Raises ValueError if a model cannot learn it."""
    with path.open("rb") as file:
        raw = file.read(LARGEST_FILE + 1)
    if len(raw) > LARGEST_FILE:
        raise ValueError(f"it is over the limit of {LARGEST_FILE:,} bytes")
    marked = (name for name, marks in BYTE_ORDER_MARKS.items() if raw.startswith(marks))
    encoding = encoding or next(marked, "utf-8")
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start} ({raw[error.start]:#04x}) is not valid {encoding}; "
            "if this is text, name its encoding, as in --encoding cp1252"
        ) from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes; if this is text, try --encoding utf-16-le")
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    if len(text) < SHORTEST_TEXT:
        raise ValueError(f"it has {len(text)} characters, and training needs {SHORTEST_TEXT}")
    if text.isspace() or len(set(text)) == 1:
        raise ValueError("it is blank, or one character repeated")
    return text


def loss_at(model: GPT, tokens: Tensor, starts: Tensor) -> Tensor:
    """The mean loss on the windows of `tokens` that begin at `starts`."""
    windows = tokens[(starts[:, None] + tp.arange(CONTEXT + 1)).to(tokens.device)]
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@tp.no_grad()
def validation_loss(model: GPT, tokens: Tensor) -> float:
    starts = tp.arange(VALIDATION_WINDOWS) * (len(tokens) - CONTEXT) // VALIDATION_WINDOWS
    return loss_at(model, tokens, starts).item()


def learning_rate(step: int, steps: int) -> float:
    """Rises over the first twentieth of the run, then falls along a cosine to a tenth."""
    warm_up = min(1.0, 20 * step / steps)
    return LEARNING_RATE * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))


class Checkpoint:
    """A file with all that a run needs to go on. `settings` tell one run from another."""

    def __init__(
        self, path: Path, model: GPT, optimizer: tp.optim.Optimizer, settings: dict[str, Any]
    ) -> None:
        self.path, self.model, self.optimizer, self.settings = path, model, optimizer, settings

    def save(self, step: int) -> None:
        state = {
            "settings": self.settings,
            "step": step,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "random": tp.get_rng_state(),
        }
        tp.save(state, self.path)

    def resume(self) -> int:
        """Restore the run, and return its step. A new run is saved, to find a bad path early."""
        if not self.path.exists():
            self.save(0)
            return 0
        state = tp.load(self.path, map_location="cpu")
        if not isinstance(state, dict) or "settings" not in state:
            raise ValueError("this script did not write it")
        for name, value in self.settings.items():
            if state["settings"].get(name) != value:
                raise ValueError(f"its run has {name} {state['settings'].get(name)}, not {value}")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        tp.set_rng_state(state["random"])
        return state["step"]


def train(
    model: GPT,
    optimizer: tp.optim.Optimizer,
    tokens: Tensor,
    done: int,
    steps: int,
    checkpoint: Checkpoint | None,
) -> None:
    split = len(tokens) - len(tokens) // 10
    training, held_out = tokens[:split], tokens[split:]
    report_at = {math.ceil(steps * part / REPORTS) for part in range(1, REPORTS + 1)}
    print(f"step {done:5}: validation loss {validation_loss(model, held_out):.3f}", flush=True)
    progress = tqdm(range(done + 1, steps + 1), unit="step", leave=False, disable=None)
    for step in progress:
        optimizer.param_groups[0]["lr"] = learning_rate(step, steps)
        loss = loss_at(model, training, tp.randint(split - CONTEXT, (BATCH,)))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if step in report_at:
            progress.write(f"step {step:5}: validation loss {validation_loss(model, held_out):.3f}")
            if checkpoint:
                checkpoint.save(step)


@tp.no_grad()
def sample(model: GPT, tokens: Tensor, count: int, temperature: float = 0.7) -> list[int]:
    """Draw `count` tokens that continue `tokens`."""
    for _ in range(count):
        logits = model(tokens[None, -CONTEXT:])[0, -1]
        tokens = tp.cat([tokens, tp.multinomial(F.softmax(logits / temperature, -1), 1)])
    return tokens[-count:].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1800, help="default: %(default)s")
    parser.add_argument("--text", type=Path, metavar="FILE", help="a text file to learn instead")
    parser.add_argument("--encoding", help="of FILE; default: UTF-8, or by its byte-order mark")
    parser.add_argument("--device", default="cpu", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--checkpoint", type=Path, help="where to save, and to resume from")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, but got {args.steps}")
    if not 0 <= args.seed < 2**64:
        parser.error(f"--seed must be from 0 to 2**64 - 1, but got {args.seed}")
    if args.encoding and not args.text:
        parser.error("--encoding needs --text")
    try:
        tp.zeros(1, device=args.device).item()
    except (RuntimeError, ValueError, ImportError) as error:
        parser.error(f"cannot train on --device {args.device}: {error}")
    try:
        text = read_text(args.text, args.encoding) if args.text else python_help()
    except (OSError, ValueError, LookupError) as error:
        parser.error(f"cannot train on {args.text}: {getattr(error, 'strerror', error)}")

    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens = tp.tensor([numbers[character] for character in text], device=args.device)
    tp.manual_seed(args.seed)
    model = GPT(len(alphabet)).to(args.device)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"{len(text):,} characters, {len(alphabet)} distinct; {size:,} parameters")

    optimizer = tp.optim.AdamW(model.parameters(), betas=(0.9, 0.99))
    checkpoint, done = None, 0
    if args.checkpoint:
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
        settings = {"--steps": args.steps, "--seed": args.seed, "the text of SHA-256": digest}
        checkpoint = Checkpoint(args.checkpoint, model, optimizer, settings)
        try:
            done = checkpoint.resume()
        except (OSError, TypeError, ValueError, pickle.UnpicklingError) as error:
            parser.error(f"cannot use --checkpoint {args.checkpoint}: {error}")

    start = time.perf_counter()
    train(model, optimizer, tokens, done, args.steps, checkpoint)
    print(f"trained in {time.perf_counter() - start:.1f} s", file=sys.stderr)
    written = "".join(alphabet[number] for number in sample(model, tokens[:CONTEXT], 400))
    # The text may hold control codes, or characters that this terminal cannot encode.
    written = "".join(c if c.isprintable() or c in "\n\t" else " " for c in written)
    encoding = sys.stdout.encoding
    print(f"\nSample:\n{written.encode(encoding, 'replace').decode(encoding)}")


if __name__ == "__main__":
    main()
