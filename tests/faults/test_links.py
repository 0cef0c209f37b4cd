"""Slow, broken and dead links."""

import itertools
import time

import pytest

from tests.support import models
from tests.support.fleet import wait_for
from tests.support.invariants import Application, ResultCounts, Versions
from tests.support.models import X
from tests.support.proxy import Proxy

THIN = {"bits_per_s": 1e6, "delay_s": 0.3}


@pytest.fixture
def linked(site):
    with Proxy(site.fleet.mqtt_port) as proxy:
        device = site.enrolled_device(keepalive_s=5, outbox_limit_mb=0.002)
        proxy.route(device)
        yield device.start(), proxy


def downloaded(device):
    return sum(part.stat().st_size for part in device.state.glob("files/*.part"))


def test_a_rollback_overtakes_a_download_on_a_thin_link(site, linked):
    device, proxy = linked
    site.deploy(models.scaler(site.folder))
    rollout = site.assign(site.push(models.scaler(site.folder, 3)))
    site.reach(rollout, "succeeded")
    big = site.push(models.heavy(site.folder, 8), name=f"{site.name}-big")
    vars(proxy).update(THIN)
    site.assign(big)
    wait_for(lambda: downloaded(device) > 900_000, "the window to have settled")
    document, started = (device.state / "desired.signed").read_bytes(), time.monotonic()
    site.fleet.post(f"rollouts/{rollout}/rollback")
    waiting = proxy.waiting
    wait_for(lambda: (device.state / "desired.signed").read_bytes() != document)
    wait_for(lambda: device.infer(site.name, X).version == 1)
    print(f"FIGURE a rollback took {time.monotonic() - started:.2f} s, behind {waiting} bytes")
    assert waiting < 1.5 * 125_000, "at most a second and a half of the link may lie before it"
    assert 0 < downloaded(device) < 8 << 20


def test_a_download_survives_resets_in_mid_chunk_while_the_old_model_serves_and_progress_shows(site, linked):
    device, proxy = linked
    site.deploy(models.scaler(site.folder))
    vars(proxy).update(THIN)
    model, before, shown = models.heavy(site.folder, 1), proxy.passed, set()
    rollout = site.assign(site.push(model))
    for size in (100_000, 300_000, 500_000):
        wait_for(lambda size=size: shown.add(device.update(site.name).get("progress")) or downloaded(device) > size)
        proxy.cut()
        assert device.infer(site.name, X).version == 1
    site.reach(rollout, "succeeded")
    assert len(shown - {None}) > 1
    assert proxy.passed - before < 1.5 * model.stat().st_size


def test_a_half_open_connection_is_noticed_at_both_ends(site, linked):
    device, proxy = linked
    versions = Versions(site)
    site.roll_out(versions.push())
    with Application(device, site.name, versions):
        proxy.down = True
        proxy.go_deaf()
        wait_for(lambda: "Disconnected" in device.log and not device.view()["online"])
        rollout, proxy.down = site.assign(versions.push()), False
        site.reach(rollout, "succeeded")


def test_through_a_long_outage_it_serves_keeps_trying_and_counts_what_it_drops(site, linked):
    (device, proxy), counts, versions = linked, ResultCounts(site.fleet), Versions(site)
    site.roll_out(versions.push())
    with Application(device, site.name, versions):
        proxy.down, proxy.attempts = True, []
        proxy.cut()
        rollout = site.assign(versions.push(), deadline_s=1, offline_grace_s=1)
        wait_for(lambda: len(proxy.attempts) >= 5)
        view = site.reach(rollout, "paused")
        assert (view["counts"], site.serving()) == ({"queued": 1}, [1]), "silence is neither success nor endless"
        counts.look(device)
        site.fleet.post(f"rollouts/{rollout}/cancel")
        proxy.down = False
        site.roll_out(f"{site.name}:2")
    pauses = [later - earlier for earlier, later in itertools.pairwise(proxy.attempts)]
    assert pauses[-1] > 2 * pauses[0]
    counts.check(may_drop=True)
    assert device.view()["records_dropped"] > 0
