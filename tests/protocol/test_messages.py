import json
import os

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from jetfleet_protocol.encoding import MAX_JSON_BYTES, decode, digest_of, encode
from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.manifest import File, Recipe
from jetfleet_protocol.messages import Chunk, Desired, Hello, Reply, Request
from jetfleet_protocol.signing import public_key_text, sign, verify
from jetfleet_protocol.storage import write_atomically

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
DESIRED = Desired(device="a", position=(1, 2), models=())


@given(st.text(), st.binary())
def test_any_text_and_attachment_survive(text, data):
    chunk = Chunk(sha256="0" * 64, offset=5, refusal=text)
    assert decode(Chunk, encode(chunk, data)) == (chunk, data)


def test_unknown_fields_are_ignored_and_other_versions_refused():
    assert decode(Hello, b'{"v": 1, "spread_s": 2, "later": {}}')[0].spread_s == 2
    with pytest.raises(BadMessage, match="protocol version 2"):
        decode(Hello, b'{"v": 2}')


@pytest.mark.parametrize("payload", [b"", b"null", b"\xff", b"[" * 100_000, b" " * MAX_JSON_BYTES + b"{}"], ids=len)
def test_malformed_is_one_kind_of_error(payload):
    with pytest.raises(BadMessage):
        decode(Hello, payload)


def test_nan_never_makes_invalid_json():
    assert json.loads(encode(Reply(id="1", body={"x": [float("nan")]})))["body"] == {"x": [None]}


def test_any_trusted_key_verifies():
    keys = [public_key_text(Ed25519PrivateKey.generate()), public_key_text(KEY)]
    assert verify(keys, Desired, sign(KEY, DESIRED))[0] == DESIRED


@given(st.data())
def test_no_bit_of_a_signed_message_can_change(data):
    payload = bytearray(sign(KEY, DESIRED))
    payload[data.draw(st.integers(0, len(payload) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(BadMessage, match="not signed"):
        verify([public_key_text(KEY)], Desired, bytes(payload))


def test_one_kind_of_message_cannot_pass_as_another():
    with pytest.raises(BadMessage, match="not signed"):
        verify([public_key_text(KEY)], Request, sign(KEY, DESIRED))


@pytest.mark.parametrize("name", ["", ".", "/etc/passwd", "../w.bin", "a/../../b", "a\0"])
def test_a_file_name_cannot_leave_its_folder(name):
    with pytest.raises(ValidationError):
        File(name=name, sha256="0" * 64, size=1)


def test_a_later_field_with_a_default_changes_no_digest():
    class Later(Recipe):
        sparsity: bool = False

    assert digest_of(Later(precision="fp16")) == digest_of(Recipe(precision="fp16")) != digest_of(Recipe())


def test_a_file_is_synced_before_it_is_renamed_and_its_folder_after(tmp_path, monkeypatch):
    target, seen = tmp_path / "file", []
    target.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", lambda fd: seen.append((os.path.isdir(fd), target.read_bytes())))
    write_atomically(target, b"new")
    assert seen == [(False, b"old"), (True, b"new")]
    assert list(tmp_path.iterdir()) == [target]
