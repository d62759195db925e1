"""What a Hugging Face folder's configuration and tokenizer say, under MEGA's keys."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tensorplay_serialization._mega.values import Array, from_json

_CONFIG_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "rope.dimension_count": "head_dim",
}
_SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_NORMAL, _CONTROL, _ADDED, _UNUSED = 1, 3, 4, 5  # GGUF's token types


def _read(path: Path) -> dict[str, Any]:
    return from_json(path.read_bytes(), str(path), dict) if path.is_file() else {}


def _tokenizer(folder: Path) -> dict[str, Any]:
    described, settings = _read(folder / "tokenizer.json"), _read(folder / "tokenizer_config.json")
    if not described:
        return {}
    model = described.get("model", {})
    vocabulary = model.get("vocab", {})
    if isinstance(vocabulary, list):  # a unigram model lists (token, score)
        vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
    known = {number: (token, _NORMAL) for token, number in vocabulary.items()}
    for added in described.get("added_tokens", ()):
        known[added["id"]] = added["content"], _CONTROL if added.get("special") else _ADDED
    if (count := max(known, default=-1) + 1) > len(known) + (1 << 20):
        raise ValueError(f"{folder}: {len(known)} tokens are numbered up to {count - 1}")
    listed = [known.get(number, ("", _UNUSED)) for number in range(count)]
    found = {
        "model": model.get("type", "unknown"),
        "tokens": Array(token for token, _ in listed),
        "token_type": Array(kind for _, kind in listed),
        "merges": Array(m if isinstance(m, str) else " ".join(m) for m in model.get("merges", ())),
        "pre_tokenizer": (described.get("pre_tokenizer") or {}).get("type", ""),
        **{key: bool(settings.get(key)) for key in ("add_bos_token", "add_eos_token")},
    }
    numbers = {token: number for number, (token, _) in known.items()}
    for role, short in _SPECIAL_TOKENS.items():
        token = settings.get(f"{short}_token") or ""
        token = token["content"] if isinstance(token, dict) else token
        found |= {f"{role}_token": token, f"{role}_token_id": numbers.get(token, -1)}
    return {f"tokenizer.{key}": value for key, value in found.items()}


def describe(folder: Path) -> dict[str, Any]:
    config, name = _read(folder / "config.json"), folder.resolve().name
    architecture, text = config.get("model_type") or "unknown", config.get("text_config") or config
    return {
        "general.architecture": architecture,
        "general.name": name,
        "general.basename": name,
        "mega.artifact.kind": "model",
        "mega.layout.tensor_order": "safetensors_header",
        "mega.source.format": "safetensors",
        "mega.source.path": str(folder),
        "model.architectures": Array(config.get("architectures") or ()),
        **{
            f"{architecture}.{key}": text[field]
            for key, field in _CONFIG_KEYS.items()
            if type(text.get(field)) is int
        },
        **_tokenizer(folder),
    }
