"""Our client and server against each other and against tensorshare's, over loopback."""

import asyncio
import base64
import contextlib
import http.client
import json
import socket
import struct
import threading
import time

import httpx
import numpy as np
import pytest
import safetensors.numpy
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

import tensorplay_interop as interop

tensorshare = pytest.importorskip("tensorshare", reason="it installs only on Python 3.11")

JSON, BINARY = "application/json", "application/octet-stream"
TENSORS = {"weight": np.arange(600_000, dtype=np.float32).reshape(3, -1), "ids": np.array([2**40])}
RAW = interop.serialize({"x": np.ones(2, np.float32)})
LIMIT = 1000
received = []


class Total(BaseModel):
    total: float


def keep(share):
    received.append(share)
    return {"message": "kept"}


async def add_up(share):
    return Total(total=sum(array.sum() for array in share.to_tensors("numpy").values()))


@pytest.fixture(autouse=True)
def direct_connections(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    received.clear()


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        base = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = FastAPI()
        for router in (
            interop.create_tensorshare_router(),
            interop.create_tensorshare_router({"url": f"{base}/ours"}, keep),
            interop.create_tensorshare_router({"url": f"{base}/small"}, keep, max_body_bytes=LIMIT),
            interop.create_async_tensorshare_router(
                {
                    "url": f"{base}/",
                    "ping": "/up",
                    "receive_tensor": "sum",
                    "response_model": Total,
                },
                add_up,
            ),
            tensorshare.create_tensorshare_router({"url": f"{base}/theirs"}, keep),
        ):
            app.include_router(router)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio", ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        yield base
        server.should_exit = True
        thread.join()


def assert_received():
    (share,) = received
    raw = base64.b64decode(share.tensors)
    assert share.size == len(raw)
    np.testing.assert_equal(safetensors.numpy.load(raw), TENSORS)


def post(url, body, media_type=JSON):
    return httpx.post(f"{url}/receive_tensor", content=body, headers={"Content-Type": media_type})


def as_json(raw, **fields):
    return json.dumps({"tensors": base64.b64encode(raw).decode(), "size": len(raw), **fields})


def test_tensorshares_client_reaches_our_server(url):
    server = tensorshare.TensorShareServer.from_dict({"url": f"{url}/ours"})
    client = tensorshare.TensorShareClient(server)
    assert not received  # its check of the route is answered, and not taken for data
    assert client.ping_server()
    assert client.send_tensor(tensorshare.TensorShare.from_dict(TENSORS)).status == 200
    assert_received()


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("pack", [dict, interop.TensorShare.from_dict])
@pytest.mark.parametrize(("path", "binary"), [("theirs", False), ("ours", False), ("ours", True)])
def test_our_client_inside_an_event_loop(url, path, binary, pack, asynchronous):
    async def main():
        client = interop.TensorShareClient(
            interop.TensorShareServer.from_dict({"url": f"{url}/{path}"})
        )
        if asynchronous:
            assert await client.async_ping_server()
            return await client.async_send_tensor(pack(TENSORS), binary=binary)
        assert client.ping_server()
        return client.send_tensor(pack(TENSORS), binary=binary)

    response = asyncio.run(main())
    assert (response.status, response.json()) == (200, {"message": "kept"})
    assert_received()
    sent = int(response.request.headers["content-length"]) / received[0].size
    assert sent == pytest.approx(1 if binary else 4 / 3, abs=1e-4)


def test_the_default_answers_are_tensorshares(url):
    assert post(url, as_json(RAW)).json() == {"message": "Success!"}
    assert httpx.get(f"{url}/ping").json() == httpx.get(f"{url}/theirs/ping").json()
    route = httpx.get(f"{url}/openapi.json").json()["paths"]["/receive_tensor"]["post"]
    assert set(route["requestBody"]["content"]) == {JSON, BINARY}
    assert str(512 << 20) in route["responses"]["413"]["description"]


def test_an_async_operation_on_routes_of_its_own(url):
    client = interop.TensorShareClient({"url": url, "ping": "up", "receive_tensor": "sum"})
    assert client.send_tensor({"x": np.arange(9)[::-2]}, binary=True).json() == {"total": 20}


def with_header(text, data=b""):
    return struct.pack("<Q", len(text)) + text.encode() + data


ENTRY = '{"dtype":"U8","shape":[2],"data_offsets":[0,2]}'
NOT_SAFETENSORS = {
    "empty": b"",
    "truncated": RAW[:-1],
    "huge header": struct.pack("<Q", 2**62) + b"{}",
    "deep header": with_header('{"a":' * 9999),
    "overlap": with_header(f'{{"a":{ENTRY},"b":{ENTRY}}}', b"12"),
    "duplicate": with_header(f'{{"a":{ENTRY},"a":{ENTRY}}}', b"12"),
    "bad nesting": with_header(f'{{"__metadata__":{{"tensorplay.tree":"["}},"a":{ENTRY}}}', b"12"),
}
JUNK = {
    "nothing": b"",
    "not JSON": b"\xff\xfe{",
    "a list": b"[]",
    "missing": b'{"size": 3}',
    "extra": as_json(RAW, **{"x" * 99_999: 1}),
    "surrogate": as_json(RAW, **{"\ud800": 1}),
    "wrong size": as_json(RAW, size=3),
    "infinite size": as_json(RAW, size=float("inf")),
    "bad base64": as_json(RAW, tensors="!" * 99_999),
    "raw": as_json(RAW, tensors=interop.serialize({"x": np.zeros(2)}).decode()),
    "deep": b"[" * 99_999,
    "wide": b"[" + b"0," * 99_999 + b"0]",
    **{f"JSON of {name}": as_json(raw) for name, raw in NOT_SAFETENSORS.items()},
    **NOT_SAFETENSORS,
}


@pytest.mark.parametrize("name", JUNK)
def test_junk_gets_a_short_422(url, name):
    response = post(f"{url}/ours", JUNK[name], BINARY if name in NOT_SAFETENSORS else JSON)
    assert response.status_code == 422
    assert response.json()["detail"][0]["msg"]
    assert len(response.content) < 1000
    assert not received


@pytest.mark.parametrize("chunked", [False, True])
def test_413_comes_before_the_body_ends(url, chunked):
    with contextlib.closing(http.client.HTTPConnection(url[7:], timeout=30)) as connection:
        connection.putrequest("POST", "/small/receive_tensor")
        connection.putheader(
            *(("Transfer-Encoding", "chunked") if chunked else ("Content-Length", 2**40))
        )
        connection.endheaders(b"%x\r\n%b\r\n" % (LIMIT + 1, bytes(LIMIT + 1)) if chunked else b"")
        response = connection.getresponse()
        assert response.status == 413
        assert f"limit of {LIMIT} bytes" in response.read().decode()


def test_the_limit_is_exact_and_the_client_sees_it(url):
    assert post(f"{url}/small", as_json(RAW).ljust(LIMIT)).status_code == 200
    assert post(f"{url}/small", as_json(RAW).ljust(LIMIT + 1)).status_code == 413
    assert post(f"{url}/small", iter([RAW[:5], RAW[5:]]), BINARY).status_code == 200
    client = interop.TensorShareClient({"url": f"{url}/small"})
    assert client.send_tensor(TENSORS, binary=True).status == 413
    assert asyncio.run(client.async_send_tensor(TENSORS)).status == 413


def test_a_wrong_route_is_found_at_once(url):
    with pytest.raises(ConnectionError, match=r"POST /nowhere .* answered 404"):
        interop.TensorShareClient({"url": url, "receive_tensor": "nowhere"})
    client = interop.TensorShareClient({"url": url, "ping": "nowhere"}, validate_endpoints=False)
    assert not client.ping_server()


def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        config = {"url": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        with pytest.raises(ConnectionError, match="Timeout"):
            interop.TensorShareClient(config, timeout=0.05)
        client = interop.TensorShareClient(config, timeout=0.05, validate_endpoints=False)
        assert not client.ping_server()
        assert not asyncio.run(client.async_ping_server())
        with pytest.raises(httpx.TimeoutException):
            client.send_tensor({"x": np.ones(1)})


def test_bad_arguments(url):
    for config in ({}, {"url": "ftp://x"}, {"url": url, "ping": 1}, {"url": url, "pong": "x"}):
        with pytest.raises(ValueError, match=r"url|p[io]ng"):
            interop.TensorShareServer.from_dict(config)
    with pytest.raises(TypeError, match="is async"):
        interop.create_tensorshare_router(custom_operation=add_up)
    with pytest.raises(TypeError, match="is not async"):
        interop.create_async_tensorshare_router(custom_operation=keep)
    with pytest.raises(ValueError, match="max_body_bytes"):
        interop.create_tensorshare_router(max_body_bytes=0)
    with pytest.raises(ValueError, match="timeout"):
        interop.TensorShareClient({"url": url}, timeout=0)
    with pytest.raises(TypeError, match=r"not numpy\.ndarray"):
        interop.TensorShareClient({"url": url}).send_tensor(np.ones(1))


def test_prepare_tensors_to_dict():
    x = np.ones((2, 2))
    for make in (lambda: {1: x}, lambda: [x, x], lambda: (x for _ in range(2))):
        expected = tensorshare.prepare_tensors_to_dict(make())
        np.testing.assert_equal(interop.prepare_tensors_to_dict(make()), expected)
    assert interop.prepare_tensors_to_dict(x)["embeddings"] is x
    with pytest.raises(ValueError, match="the same as strings"):
        interop.prepare_tensors_to_dict({1: x, "1": x})
