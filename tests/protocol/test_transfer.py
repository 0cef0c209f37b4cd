"""The pull window, on a simulated link with a simulated clock."""

import heapq
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetfleet_protocol.manifest import File
from jetfleet_protocol.transfer import Pull


def simulate(content, bytes_per_s, round_trip_s, held=0, loss=0.0, repeats=0.0, seed=0):
    """Returns the file, the seconds taken, and the longest that anything else would have queued behind it."""
    chance, received = random.Random(seed), bytearray(content[:held])
    pull = Pull(File(name="f", sha256="0" * 64, size=len(content)), held, 0)
    now, link_free_at, longest_queue_s, arrivals = 0.0, 0.0, 0.0, []
    while not pull.done:
        for fetch in pull.due(now):
            for _ in range(1 + (chance.random() < repeats)):
                link_free_at = max(link_free_at, now + round_trip_s) + fetch.length / bytes_per_s
                longest_queue_s = max(longest_queue_s, link_free_at - now - round_trip_s)
                if chance.random() >= loss:
                    heapq.heappush(arrivals, (link_free_at, fetch.offset, fetch.length))
        if arrivals and arrivals[0][0] <= now + 0.1:
            now, offset, length = heapq.heappop(arrivals)
            received += pull.accept(offset, content[offset : offset + length], now)
        else:
            now += 0.1
    return bytes(received), now, longest_queue_s


@given(st.integers(0, 400_000), st.floats(0, 1), st.floats(0, 0.3), st.floats(0, 0.3), st.integers(0, 99))
def test_the_file_arrives_whole_whatever_is_lost_or_repeated(size, share_held, loss, repeats, seed):
    content = random.Random(seed).randbytes(size)
    assert simulate(content, 1e5, 0.2, int(size * share_held), loss, repeats, seed)[0] == content


@pytest.mark.parametrize(
    ("bits_per_s", "round_trip_s"), [(256e3, 0.3), (1e6, 0.3), (2e6, 0.2), (10e6, 1.2), (100e6, 0.02)]
)
def test_the_window_fills_a_link_without_burying_other_messages(bits_per_s, round_trip_s):
    size = int(min(40e6, bits_per_s / 8 * 120))
    _, seconds, longest_queue_s = simulate(bytes(size), bits_per_s / 8, round_trip_s)
    assert size * 8 / seconds > 0.6 * bits_per_s
    assert longest_queue_s < 2.1
