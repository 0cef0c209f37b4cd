"""Requests as streaming and generated clients send them."""

import json
import socket

import httpx
import pytest

from jetfleet_agent.http import bodies
from jetfleet_agent.http.server import serve_http
from jetfleet_agent.state.layout import Layout

INPUT = {"name": "x", "shape": [2], "datatype": "FP32", "data": [1, 2], "parameters": None}


def test_null_is_the_same_as_absent():
    request = {"id": None, "parameters": None, "outputs": None, "inputs": [INPUT]}
    assert bodies.read_request(json.dumps(request).encode(), None)[1]["x"].tolist() == [1, 2]


def test_platforms_have_the_protocols_names():
    model = {"version": 1, "inputs": [], "outputs": []}
    names = [bodies.metadata("m", model, backend)["platform"] for backend in ("tensorrt", "onnxruntime")]
    assert names == ["tensorrt_plan", "onnxruntime_onnx"]


@pytest.fixture
def url(tmp_path):
    Layout(tmp_path).create()
    with serve_http(0, (), tmp_path, str) as address:
        yield address


def test_a_chunked_body_is_read_whole_and_the_connection_goes_on(url):
    text = json.dumps({"inputs": [INPUT | {"shape": [3]}]}).encode()
    with httpx.Client(trust_env=False) as client:
        for _ in range(2):
            answer = client.post(f"{url}/v2/models/m/infer", content=iter([text[:9], text[9:]]))
            assert "has 2 values" in answer.json()["error"]
            assert "connection" not in answer.headers


@pytest.mark.parametrize(("chunks", "status"), [(b"fffffff\r\n", 413), (b"xyz\r\n", 400), (b"2\r\nabcd", 400)])
def test_chunks_that_are_too_large_or_malformed_are_refused(url, chunks, status):
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.sendall(b"POST /v2/models/m/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks)
        assert connection.recv(12) == b"HTTP/1.1 %d" % status
