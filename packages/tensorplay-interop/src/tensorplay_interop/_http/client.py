"""A client for our server and for tensorshare's."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tensorplay_interop import _processor, _saving
from tensorplay_interop._backends import import_required
from tensorplay_interop._codec import writing
from tensorplay_interop._http import protocol
from tensorplay_interop._http.protocol import TensorShareServer
from tensorplay_interop._share import TensorShare

if TYPE_CHECKING:
    import httpx

_CHUNK_BYTES = 1 << 20


class _ServerCheckError(ConnectionError, AssertionError):
    """Code written for tensorshare catches AssertionError."""


class TensorShareClient:
    """Sends tensors to one server. Every method may be called inside a running event loop.

    ``timeout`` is the most seconds to wait for a connection, or for any one read or write.
    ``validate_endpoints`` checks both routes at once, and raises ``ConnectionError``.
    """

    def __init__(
        self,
        server_config: TensorShareServer | Mapping[str, Any],
        timeout: float | None = 10,
        validate_endpoints: bool = True,
    ) -> None:
        import_required(["httpx"], "`TensorShareClient`")
        import httpx

        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number or None, not {timeout}")
        self.server, self.timeout = protocol.as_server(server_config), timeout
        self._tls = httpx.create_ssl_context()  # slow to make, so made once
        if validate_endpoints:
            self._check_routes()

    def _check_routes(self) -> None:
        import httpx

        # An empty object is refused by the right route, and reaches no one's operation.
        checks: list[tuple[str, Any, Any, int]] = [
            ("GET", self.server.ping, None, 200),
            ("POST", self.server.receive_tensor, {}, 422),
        ]
        with httpx.Client(verify=self._tls, timeout=self.timeout) as session:
            for method, url, body, expected in checks:
                route = f"{method} {url.path} at {url.host}:{url.port}"
                try:
                    status = session.request(method, str(url), json=body).status_code
                except httpx.TransportError as error:
                    raise _ServerCheckError(f"{route} failed: {error!r}") from error
                if status != expected:
                    raise _ServerCheckError(f"{route} answered {status}, not {expected}")

    def ping_server(self) -> bool:
        """Whether the server can be reached and answers 200."""
        import httpx

        try:
            response = httpx.get(str(self.server.ping), verify=self._tls, timeout=self.timeout)
        except httpx.TransportError:
            return False
        return response.status_code == 200

    async def async_ping_server(self) -> bool:
        """``ping_server``, without blocking the event loop."""
        import httpx

        try:
            async with httpx.AsyncClient(verify=self._tls, timeout=self.timeout) as session:
                return (await session.get(str(self.server.ping))).status_code == 200
        except httpx.TransportError:
            return False

    def send_tensor(
        self, tensor_data: TensorShare | Mapping[Any, Any], *, binary: bool = False
    ) -> httpx.Response:
        """Post a ``TensorShare`` or a dict of tensors, and return the response of any status.

        ``binary=True`` streams raw safetensors, which tensorshare's own server does not take.
        """
        import httpx

        headers, chunks = _body(tensor_data, binary)
        with httpx.Client(verify=self._tls, timeout=self.timeout) as session:
            url = str(self.server.receive_tensor)
            return _with_status(session.post(url, headers=headers, content=chunks))

    async def async_send_tensor(
        self, tensor_data: TensorShare | Mapping[Any, Any], *, binary: bool = False
    ) -> httpx.Response:
        """``send_tensor``, without blocking the event loop."""
        import httpx

        headers, chunks = await asyncio.to_thread(_body, tensor_data, binary)

        async def content() -> AsyncIterator[bytes]:
            while chunk := await asyncio.to_thread(next, chunks, b""):
                yield chunk

        async with httpx.AsyncClient(verify=self._tls, timeout=self.timeout) as session:
            url = str(self.server.receive_tensor)
            return _with_status(await session.post(url, headers=headers, content=content()))


def _with_status(response: Any) -> httpx.Response:
    response.status = response.status_code  # the name that code written for tensorshare reads
    return response


def _body(data: object, binary: bool) -> tuple[dict[str, str], Iterator[bytes]]:
    if not isinstance(data, TensorShare | Mapping):
        kind = f"{type(data).__module__}.{type(data).__qualname__}"
        raise TypeError(f"tensor_data must be our TensorShare or a dict of tensors, not {kind}")
    pieces: Iterable[Any]
    if isinstance(data, Mapping) and binary:
        if not data:
            raise ValueError("tensor_data is an empty dict; there is nothing to send")
        size, pieces = writing._plan(*_saving._prepared(data, None, None))
    else:
        share = data if isinstance(data, TensorShare) else TensorShare.from_dict(data)
        if binary:
            size, pieces = int(share.size), map(_processor.decode, _chunks([share.tensors]))
        else:
            # Base64 needs no escaping, so the payload is not copied into a JSON string.
            pieces = [b'{"tensors":"', share.tensors, b'","size":%d}' % share.size]
            size = sum(map(len, pieces))
    media_type = protocol.BINARY if binary else protocol.JSON
    return {"Content-Type": media_type, "Content-Length": str(size)}, _chunks(pieces)


def _chunks(pieces: Iterable[Any]) -> Iterator[bytes]:
    for piece in pieces:
        for at in range(0, len(piece), _CHUNK_BYTES):
            yield bytes(piece[at : at + _CHUNK_BYTES])
