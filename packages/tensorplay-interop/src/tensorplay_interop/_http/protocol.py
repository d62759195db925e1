"""What the client and the server agree on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, HttpUrl

from tensorplay_interop import _registry

JSON, BINARY = "application/json", "application/octet-stream"


class DefaultResponse(BaseModel):
    """The server's answer, unless it is given another ``response_model``."""

    message: str


class TensorShareServer(BaseModel):
    """Where a server and its two routes are."""

    model_config = ConfigDict(extra="forbid")

    url: HttpUrl
    ping: HttpUrl
    receive_tensor: HttpUrl
    response_model: type[BaseModel] = Field(default=DefaultResponse, exclude=True)

    @classmethod
    def from_dict(cls, server_config: Mapping[str, Any]) -> Self:
        """From a ``url``, and optionally a ``response_model`` and each route's path below it."""
        if not isinstance(server_config, Mapping):
            raise TypeError(f"server_config must be a dict, not {type(server_config).__name__}")
        config = {"url": None, "ping": "ping", "receive_tensor": "receive_tensor", **server_config}
        for key in ("url", "ping", "receive_tensor"):
            value = config[key]
            if (
                not isinstance(value, str)
                or "?" in value
                or "#" in value
                or (key != "url" and "://" in value)
            ):
                kind = "a URL" if key == "url" else "a path"
                raise ValueError(f"`{key}` must be {kind} without a query, not {value!r}")
            if key != "url":
                config[key] = f"{config['url'].rstrip('/')}/{value.lstrip('/')}"
        return cls(**config)


def as_server(config: TensorShareServer | Mapping[str, Any]) -> TensorShareServer:
    return config if isinstance(config, TensorShareServer) else TensorShareServer.from_dict(config)


def prepare_tensors_to_dict(data: Any) -> dict[str, Any]:
    """Name tensors: one as ``embeddings``, many as ``embeddings_0``..., a dict's by its keys."""
    if isinstance(data, Mapping):
        named = {str(key): tensor for key, tensor in data.items()}
        if len(named) < len(data):
            raise ValueError(f"two of the keys {list(data)!r:.200} are the same as strings")
        return named
    if isinstance(data, Iterable) and not _registry.owner(data):
        return {f"embeddings_{index}": tensor for index, tensor in enumerate(data)}
    return {"embeddings": data}
