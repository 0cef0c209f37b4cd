"""Patches, rate limits and shared timing caches."""

import hashlib
import json
import time

import onnx
import zstandard

from jetfleet_agent.remote import direct
from jetfleet_agent.state.credentials import Credentials
from jetfleet_agent.state.layout import Layout
from jetfleet_protocol import topics
from jetfleet_protocol.encoding import decode, encode
from jetfleet_protocol.enrolment import TIMINGS_PATH
from jetfleet_protocol.messages import Ask, Chunk, Fetch, Offer
from jetfleet_protocol.storage import sha256_of
from tests.support import models
from tests.support.fleet import Fleet, wait_for
from tests.support.interpreters import SimulatedJetson
from tests.support.mqtt import as_device
from tests.support.proxy import Proxy


def retrained(path, factor):
    """One of its two weights changes a little."""
    model = onnx.load(path)
    last = model.graph.initializer[-1]
    last.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(last) * factor, last.name))
    onnx.save(model, changed := path.with_name(f"{factor}-{path.name}"))
    return changed


def test_an_update_is_a_patch_that_is_made_once_resumes_and_is_counted(fleet, tmp_path):
    with fleet.site(tmp_path) as site, Proxy(fleet.mqtt_port) as proxy:
        proxy.route(device := site.enrolled_device())
        device.start()
        site.device()
        site.deploy(first := models.heavy(tmp_path, 4))
        size, passed, second = first.stat().st_size, proxy.passed, retrained(first, 1.01)
        assert passed < 0.9 * size
        reference, stored = site.push(second), len(list(fleet.home.glob("files/*")))
        proxy.rate_limit = passed + 600_000
        rollout = site.assign(reference)
        wait_for(lambda: any(part.stat().st_size > 400_000 for part in device.state.glob("files/*.*.part")))
        device.kill()
        proxy.rate_limit = float("inf")
        device.launch()
        site.reach(rollout, "succeeded")
        assert (device.state / "files" / sha256_of(second)).read_bytes() == second.read_bytes()
        assert int(device.log.rpartition(f"as a patch of {reference} from byte ")[2].split()[0]) > 400_000
        assert (list(device.state.glob("files/*.part")), len(list(fleet.home.glob("files/*")))) == ([], stored + 1)
        wait_for(lambda: 1.1 * size < site.devices[1].view()["bytes_down"])
        assert site.devices[1].view()["bytes_down"] < 1.3 * size
        assert "MB to it" in fleet.cli("device", "show", device.id).stdout

        (source := device.state / "files" / sha256_of(second)).write_bytes(bytes(source.stat().st_size))
        site.deploy(retrained(first, 1.02))
        assert ["whole file is fetched" in each.log for each in site.devices] == [True, False]

        site.deploy(models.scaler(tmp_path))
        site.deploy(models.scaler(tmp_path, 3))
        fleet.cli("model", "prune", "--keep", 1)
        assert max(path.stat().st_size for path in fleet.home.glob("files/*")) < 100_000


def test_a_patch_reveals_nothing_of_a_version_that_was_not_assigned(site):
    owner, other = site.device(), site.enrolled_device(labels={"test": "another"})
    site.deploy(first := models.heavy(site.folder, 1))
    site.deploy(second := retrained(first, 1.01))
    ask = Ask(sha256=sha256_of(second), source=sha256_of(first))

    def answer(device, message, schema):
        with as_device(device) as peer:
            peer.publish(topics.up(device.id, message.kind), encode(message))
            return decode(schema, peer.until(topics.down(device.id, schema.kind))[-1][1])[0]

    assert answer(other, ask, Offer).patch is None
    other.start()
    site.fleet.cli("rollout", "start", f"{site.name}:2", "--select", f"id={other.id}", "--wait")
    for device in (owner, other):
        device.stop()
    assert answer(other, ask, Offer).source is None
    fetch = Fetch(sha256=answer(owner, ask, Offer).patch.sha256, offset=0, length=9)
    assert [bool(answer(device, fetch, Chunk).refusal) for device in (owner, other)] == [False, True]


def test_each_limit_holds_a_download_back(tmp_path):
    """Only that it is no faster than allowed, which a slow machine cannot break."""
    fleet = Fleet(tmp_path)
    with fleet, fleet.site(tmp_path) as site:
        device = site.enrolled_device()
        for limit in ("its own", "device_download_mbit_s", "download_mbit_s"):
            fleet.stop()
            fleet.configure(**{"device_download_mbit_s": 1e6} | ({} if limit == "its own" else {limit: 1}))
            fleet.start()
            device.stop()
            device.configure(download_mbit_s=1 if limit == "its own" else 1e6)
            device.start()
            reference = site.push(models.heavy(tmp_path, 1, seed=len(limit)), name=f"m{len(limit)}")
            started = time.monotonic()
            site.roll_out(reference)
            assert time.monotonic() - started > 5, limit


def timings_used(device, name):
    plan = next((device.state / "plans" / device.model(name)["engine"]).iterdir())
    return json.loads(plan.read_bytes().partition(b"\n")[0])["timings"]


def test_the_first_device_of_a_platform_shares_its_timing_cache_and_a_bad_one_is_replaced(site, tmp_path):
    def jetson(version="10.3.0", **settings):
        (folder := tmp_path / f"jetson-{len(site.devices)}").mkdir()
        device = site.device(**SimulatedJetson(folder, version, "36.4.3").settings, **settings)
        wait_for(lambda: len(site.devices) == 1 or device.model(site.name).get("engine"))
        return device

    def call(device, method, body=None, **query):
        query |= {"model": site.name, "fingerprint": first.view()["platform"]["fingerprint"]}
        query |= {"sha256": hashlib.sha256(body).hexdigest()} if body else {}
        return direct.call(Credentials(Layout(device.state)), method, TIMINGS_PATH, body, **query)

    first = jetson()
    site.deploy(models.scaler(tmp_path))
    wait_for(lambda: "Shared the timing cache" in first.log)
    second, apart, elsewhere = jetson(), jetson(share_timings=False), jetson("8.5.2.2")
    assert [timings_used(device, site.name) for device in site.devices] == ["", "timing ", "", ""]
    wait_for(lambda: "Shared the timing cache" in second.log)

    for bad in (zstandard.compress(b"rubbish" * 9), b"not even compressed"):
        tag = call(first, "GET").tag
        assert not call(elsewhere, "POST", bad, replaces=tag)
        assert not call(first, "POST", bad, replaces="")
        assert call(first, "POST", bad, replaces=tag)
        late = jetson()
        assert timings_used(late, site.name) == ""
        wait_for(lambda late=late: "Shared the timing cache" in late.log)
    assert zstandard.decompress(call(apart, "GET").content) == b"timing "
    site.fleet.cli("device", "revoke", late.id)
    assert (call(late, "GET"), call(first, "GET").tag) == (None, "")
