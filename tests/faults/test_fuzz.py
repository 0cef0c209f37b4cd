"""Sound inputs, damaged at random. Each parser must take them or refuse them in its own words."""

import io
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jetfleet_agent.http.bodies import read_request
from jetfleet_client import wire
from jetfleet_protocol import messages, tensors
from jetfleet_protocol.encoding import decode, encode
from jetfleet_protocol.enrolment import EnrolmentToken
from jetfleet_protocol.errors import BadMessage, JetfleetError
from jetfleet_protocol.manifest import File
from jetfleet_protocol.transfer import Pull
from jetfleet_protocol.window import Window
from jetfleet_server.devices.rules import selectors
from jetfleet_server.modelfiles.formats import require_onnx
from jetfleet_server.modelfiles.weights import weight_files
from tests.support import models
from tests.support.needs import ROOT

EXAMPLES = int(os.environ.get("JETFLEET_TEST_EXAMPLES", 150))
fuzzed = settings(max_examples=EXAMPLES, suppress_health_check=[HealthCheck.function_scoped_fixture])
SCHEMAS = {schema.kind: schema for schema in messages.Message.__subclasses__()}
MESSAGES = json.loads((ROOT / "tests/promises/messages.json").read_text())
ODD_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from([10**400, -1, "\0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@st.composite
def damaged(draw, content):
    content = bytearray(content)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(content)))
        content[at : at + draw(st.sampled_from([0, 1, 1, 4, len(content)]))] = draw(st.binary(max_size=4))
    return bytes(content)


@st.composite
def altered(draw, value):
    """Still JSON, with one value somewhere replaced."""
    if not (isinstance(value, dict | list) and value and draw(st.integers(0, 7))):
        return draw(ODD_VALUES)
    key, copy = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))), value.copy()
    copy[key] = draw(altered(value[key]))
    return copy


def spoilt(value):
    return damaged(json.dumps(value).encode()) | altered(value).map(lambda other: json.dumps(other).encode())


@pytest.mark.parametrize("kind", SCHEMAS)
@fuzzed
@given(st.data())
def test_a_message_is_refused_or_can_be_passed_on(kind, data):
    try:
        message, _ = decode(SCHEMAS[kind], data.draw(spoilt(MESSAGES[kind])))
    except BadMessage:
        return
    assert json.loads(encode(message), parse_constant=pytest.fail)["v"] == 1


@fuzzed
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300), st.floats(0, 100))))
def test_chunks_in_any_order_and_of_any_length_only_ever_extend_the_file(chunks):
    content, held, now = bytes(range(256)), b"", 0
    pull = Pull(File(name="f", sha256="0" * 64, size=len(content)), 0, now)
    for offset, length, pause_s in chunks:
        now += pause_s
        assert all(fetch.offset + fetch.length <= len(content) for fetch in pull.due(now))
        held += pull.accept(offset, (content + bytes(400))[offset : offset + length], now)
    assert held == content[: pull.received]


@fuzzed
@given(spoilt({"model": "m", "tensors": [["x", "float32", [1, 4]], ["y", "int8", []]]}))
def test_the_header_of_a_clients_frame(text):
    with suppress(wire.BadFrame):
        _, layout = wire.parse_header(text)
        assert all(0 <= wire.byte_count(dtype, shape) <= wire.MAX_TENSOR_BYTES for _, dtype, shape in layout)


@fuzzed
@given(spoilt({"inputs": [{"name": "x", "shape": [2], "datatype": "FP32", "data": [1, 2], "parameters": {"a": 1}}]}))
def test_a_local_http_request(body):
    with suppress(JetfleetError):
        envelope, arrays = read_request(body, None)
        assert [list(array.shape) for array in arrays.values()] == [each.shape for each in envelope.inputs]


@pytest.mark.filterwarnings("ignore")  # NumPy's, about headers that it mends
@fuzzed
@given(damaged(tensors.pack(models.X)))
def test_an_npz(content):
    with suppress(JetfleetError):
        assert all(isinstance(array, np.ndarray) for array in tensors.unpack(io.BytesIO(content), "it").values())


@fuzzed
@given(data=st.data())
def test_a_model_file(tmp_path, data):
    (path := tmp_path / "damaged").write_bytes(data.draw(damaged(models.scaler(tmp_path).read_bytes())))
    with suppress(JetfleetError):
        require_onnx(path)
        assert weight_files(path, "it", lambda _: None) == []


@fuzzed
@given(damaged(b"site in (berlin, osaka),jetpack>=6.1,id!=gate-[0-9]*,module=Orin"))
def test_a_selector(text):
    facts = {"site": "berlin", "jetpack": "6.2", "id": "pole-1", "module": "Orin NX"}
    with suppress(JetfleetError):
        assert selectors.matching_ids([text.decode(errors="replace")], {"a": facts, "b": {"id": "b"}}) in (
            ["a"],
            ["b"],
            ["a", "b"],
        )


@fuzzed
@given(damaged(b"mon-fri 22:00-04:30"))
def test_a_window(text):
    with suppress(ValueError):
        window = Window.from_text(text.decode(errors="replace"))
        assert Window.from_text(str(window)) == window


TOKEN = EnrolmentToken(url="https://fleet.example.com:8443", ca_fingerprint="0" * 64, secret="secret")


@fuzzed
@given(damaged(TOKEN.to_text().encode()))
def test_an_enrolment_token(text):
    with suppress(JetfleetError):
        assert EnrolmentToken.from_text(text.decode(errors="replace")) == TOKEN


@pytest.mark.timeout(600 + 4 * EXAMPLES)
def test_the_api_fails_on_nothing_that_its_own_description_suggests(own_site):
    """Webhooks are left out, since the server would post to made-up addresses; and so is locking ourselves out."""
    fleet = own_site.fleet
    own_site.device()
    own_site.deploy(models.scaler(own_site.folder))
    # 503 says that a device did not answer in the time given.
    checks = '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "3xx", "4xx", "503"]\n'
    (own_site.folder / "schemathesis.toml").write_text(checks)
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{fleet.operator['url']}/openapi.json"),
        *("--tls-verify", fleet.home / "ca.crt", "--header", f"Authorization: Bearer {fleet.operator['token']}"),
        *("--checks", "not_a_server_error,response_schema_conformance", "--phases", "fuzzing"),
        *("--exclude-path-regex", "webhooks|operators/|revocation", "--suppress-health-check", "all"),
        *(
            "--request-timeout",
            120,
            "--seed",
            1,
            "--max-examples",
            EXAMPLES // 10,
            "--generation-database",
            "none",
            "--no-color",
        ),
    ]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=own_site.folder)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
