"""FastAPI routers that receive tensors."""

# Annotations are not postponed here: FastAPI reads those of the routes, which name local imports.

import binascii
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import ByteSize, ValidationError

from tensorplay_interop import _codec, _processor, _trees
from tensorplay_interop._backends import require_backend
from tensorplay_interop._http import protocol
from tensorplay_interop._http.protocol import DefaultResponse, TensorShareServer
from tensorplay_interop._share import TensorShare

if TYPE_CHECKING:
    from fastapi import APIRouter, Request

DEFAULT_MAX_BODY_BYTES = 512 << 20
_SUCCESS = {"message": "Success!"}
_MAX_COMMAS = (
    64  # the JSON form has one; a body of millions of values would take gigabytes to parse
)
_MAX_CHECK_BYTES = 1024

_Config = TensorShareServer | Mapping[str, Any] | None


@require_backend("fastapi")
def create_tensorshare_router(
    server_config: _Config = None,
    custom_operation: Callable[[TensorShare], Any] | None = None,
    *,
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
) -> "APIRouter":
    """The two routes. ``custom_operation`` gets each ``TensorShare`` in a worker thread."""
    from fastapi.concurrency import run_in_threadpool

    if custom_operation is None:
        return _router(server_config, None, max_body_bytes)
    if _is_async(custom_operation):
        raise TypeError("custom_operation is async; use create_async_tensorshare_router")
    return _router(
        server_config, lambda share: run_in_threadpool(custom_operation, share), max_body_bytes
    )


@require_backend("fastapi")
def create_async_tensorshare_router(
    server_config: _Config = None,
    custom_operation: Callable[[TensorShare], Awaitable[Any]] | None = None,
    *,
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
) -> "APIRouter":
    """The two routes. ``custom_operation`` is awaited with each ``TensorShare``."""
    if custom_operation is not None and not _is_async(custom_operation):
        raise TypeError("custom_operation is not async; use create_tensorshare_router")
    return _router(server_config, custom_operation, max_body_bytes)


def _is_async(operation: object) -> bool:
    if not callable(operation):
        raise TypeError(f"custom_operation must be callable, not {type(operation).__name__}")
    return any(map(inspect.iscoroutinefunction, (operation, type(operation).__call__)))


def _router(
    config: _Config, operation: Callable[[TensorShare], Awaitable[Any]] | None, limit: int
) -> "APIRouter":
    from fastapi import APIRouter, HTTPException, Request
    from fastapi.concurrency import run_in_threadpool
    from fastapi.responses import JSONResponse

    if not isinstance(limit, int) or limit < 1:
        raise ValueError(f"max_body_bytes must be a positive integer, not {limit!r}")
    server = protocol.as_server(config or {"url": "http://localhost:8000"})  # only paths matter
    router = APIRouter(tags=["tensorshare"])
    content = {
        protocol.JSON: {"schema": TensorShare.model_json_schema()},
        protocol.BINARY: {"schema": {"type": "string", "format": "binary"}},
    }

    @router.get(server.ping.path or "/")
    async def ping() -> DefaultResponse:
        return DefaultResponse(message="The TensorShare router is up and running!")

    @router.post(
        server.receive_tensor.path or "/",
        response_model=server.response_model,
        openapi_extra={"requestBody": {"required": True, "content": content}},
        responses={
            413: {"description": f"The body is over {limit} bytes"},
            422: {"description": "The body does not hold valid tensors"},
        },
    )
    async def receive_tensor(request: Request) -> Any:
        body = await _read_body(request, limit)
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        parse = _from_binary if media_type == protocol.BINARY else _from_json
        try:
            share = await run_in_threadpool(parse, body)
        except (ValueError, OverflowError) as error:
            raise HTTPException(422, _details(error)) from None
        if share is None:
            return JSONResponse(_SUCCESS)
        body.clear()
        return _SUCCESS if operation is None else await operation(share)

    return router


async def _read_body(request: "Request", limit: int) -> bytearray:
    from fastapi import HTTPException
    from starlette.requests import ClientDisconnect

    too_large = HTTPException(413, f"the body is over this server's limit of {limit} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise too_large
    body = bytearray()  # grown as data arrives: a declared length is only a claim
    try:
        async for chunk in request.stream():
            if len(body) + len(chunk) > limit:
                raise too_large
            body += chunk
    except ClientDisconnect:
        raise HTTPException(400, f"the body ended after {len(body)} bytes") from None
    return body


def _check_safetensors(data: bytes | bytearray) -> None:
    with _codec.Reader(data) as reader:
        if (outline := reader.metadata.get(_trees.METADATA_KEY)) is not None:
            _trees.skeleton(outline, reader.tensors)


def _from_binary(body: bytearray) -> TensorShare:
    _check_safetensors(body)
    encoded = binascii.b2a_base64(body, newline=False)
    return TensorShare.model_construct(tensors=encoded, size=ByteSize(len(body)))


def _from_json(body: bytearray) -> TensorShare | None:
    """None for the check that tensorshare's client makes, which is no one's data."""
    if _is_client_check(body):
        return None
    if body.count(b",") > _MAX_COMMAS:
        raise ValueError("expected a JSON object with only the fields tensors and size")
    share = TensorShare.model_validate_json(body)
    _check_safetensors(_processor.decode(share.tensors))
    return share


def _is_client_check(body: bytearray) -> bool:
    """It is a single zero named ``embeddings``, as raw safetensors where base64 belongs."""
    if len(body) > _MAX_CHECK_BYTES:
        return False
    zero = _codec.Outgoing("embeddings", "float32", (1, 1), lambda: [bytes(4)])
    raw = _codec.encode([zero])
    try:
        return json.loads(body) == {"tensors": raw.decode(), "size": len(raw)}
    except (ValueError, RecursionError):
        return False


def _details(error: Exception) -> list[dict[str, Any]]:
    """In FastAPI's form, but without its echo of the input, which may be huge."""
    found: list[Any] = [{"type": "value_error", "loc": (), "msg": str(error)}]
    if isinstance(error, ValidationError):
        found = error.errors(include_input=False)

    def brief(text: object) -> str:
        return str(text)[:300].encode(errors="backslashreplace").decode()

    return [
        {"type": item["type"], "loc": ["body", *map(brief, item["loc"])], "msg": brief(item["msg"])}
        for item in found
    ]
