import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetfleet_protocol.errors import BadMessage
from jetfleet_protocol.patches import MAX_BLOCK_BYTES, Piece, apply_patch, make_patch
from jetfleet_server.modelfiles.regions import matched, regions_of
from tests.support import models

WEIGHTS = {f"w{n}": models.normal(128, 128, seed=n) for n in range(10)}


def round_trip(new, old, pieces):
    patch = b"".join(make_patch(io.BytesIO(new), io.BytesIO(old), pieces))
    blocks = list(apply_patch(io.BytesIO(patch), io.BytesIO(old), len(new)))
    assert b"".join(blocks) == new
    assert all(len(block) <= MAX_BLOCK_BYTES for block in blocks)
    return patch


@given(st.binary(min_size=64, max_size=64), st.data())
def test_any_pieces_give_the_file_back(old, data):
    new, pieces = b"", []
    for _ in range(data.draw(st.integers(0, 5))):
        start, length = data.draw(st.integers(0, 32)), data.draw(st.integers(1, 32))
        new += data.draw(st.just(old[start : start + length]) | st.binary(min_size=length, max_size=length))
        pieces.append(
            Piece(length, data.draw(st.sampled_from([None, 1, 2, 4, 8])), data.draw(st.sampled_from([None, start])))
        )
    round_trip(new, old, pieces)


def test_a_long_tensor_is_applied_in_blocks():
    old = models.normal(700_001)
    round_trip((old * 1.01).tobytes(), old.tobytes(), [Piece(old.nbytes, 4, 0)])


@given(st.data())
def test_a_damaged_patch_is_refused_or_gives_the_stated_size(data):
    old = bytes(range(200))
    patch = bytearray(
        round_trip(old[:100] + bytes(200), old, [Piece(100, 1, 0), Piece(100, 4, 100), Piece(100, 2, None)])
    )
    patch[data.draw(st.integers(0, len(patch) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        blocks = list(apply_patch(io.BytesIO(patch), io.BytesIO(old), 300))
    except BadMessage:
        return
    assert sum(map(len, blocks)) == 300


def saved(folder, weights, external):
    nodes = [models.node("Sum", ["x", *weights], ["y"])]
    location = f"{len(list(folder.iterdir()))}.bin"
    graph = models.save(
        folder, nodes, {"x": [1]}, {"y": [128, 128]}, weights, save_as_external_data=external, location=location
    )
    content = (folder / location if external else graph).read_bytes()
    return content, regions_of(graph, location if external else None, len(content))


@pytest.mark.parametrize(("was_external", "external"), [(False, False), (True, True), (False, True)])
@pytest.mark.parametrize(
    ("weights", "share"),
    [
        (dict(reversed((WEIGHTS | {"w9": -WEIGHTS["w0"]}).items())), 0.1),
        ({f"onnx::{name}": weight for name, weight in WEIGHTS.items()}, 0.01),
        ({name: weight * (1 + 0.01 * models.normal(128, 128)) for name, weight in WEIGHTS.items()}, 0.7),
        ({"new": models.normal(128, 1280, seed=77)}, 0.88),
    ],
    ids=["one changed and all moved", "all renamed", "all retrained", "nothing alike"],
)
def test_tensors_are_found_wherever_they_lie(tmp_path, was_external, external, weights, share):
    (old, before), (new, after) = saved(tmp_path, WEIGHTS, was_external), saved(tmp_path, weights, external)
    assert len(round_trip(new, old, matched(after, before))) < share * len(new)
