import hashlib
import os
from contextlib import closing

import pytest

from jetfleet_agent.config import load_config
from jetfleet_agent.state.attempts import Attempts
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.outbox import Outbox
from jetfleet_agent.state.switch_lock import SwitchLock
from jetfleet_protocol.errors import JetfleetError
from tests.support.values import engine, manifest, platform


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "agent.db")) as opened:
        yield opened


def test_the_outbox_keeps_records_across_runs_until_they_are_acknowledged(database):
    first = Outbox(database, 1 << 20)
    for number in range(3):
        first.append("result", {"n": number, "score": float("nan")})
    second = Outbox(database, 1 << 20)
    second.append("result", {"n": 3})
    batch = second.oldest()
    assert [record.body for record in batch.records] == [{"n": n, "score": None} for n in range(3)]
    assert [second.acknowledge(batch.stream, 2) for _ in range(2)] == [True, False]
    assert [record.sequence for record in second.oldest().records] == [3]
    second.acknowledge(batch.stream, 3)
    assert second.oldest().stream != batch.stream


def test_a_full_outbox_drops_its_oldest(database):
    outbox = Outbox(database, 1000)
    for _ in range(20):
        outbox.append("result", {"text": "x" * 89})
    assert [record.sequence for record in outbox.oldest().records] == [16, 17, 18, 19, 20]


def test_held_results_wait_for_one_commit_and_a_stream_that_is_dropped_whole_leaves_its_end(database):
    earlier = Outbox(database, 1000)
    for _ in range(3):
        earlier.hold("result", {"score": float("nan")})
    assert earlier.oldest() is None
    earlier.flush()
    assert [record.body for record in earlier.oldest().records] == [{"score": None}] * 3
    later = Outbox(database, 1000)
    for _ in range(20):
        later.append("result", {"text": "x" * 89})
    assert [(record.sequence, record.kind) for record in later.oldest().records] == [(3, "dropped")]


def test_work_that_keeps_cutting_the_power_stops_until_the_conditions_change(database):
    for _ in range(5):
        Attempts(database, "same", "boot", 1).begin("build")
    backoff = Attempts(database, "same", "boot", 1).backoffs()["build"]
    assert (backoff.failure.kind, backoff.failure.attempts, backoff.lasting) == ("interrupted", 5, True)
    assert Attempts(database, "upgraded", "boot", 1).backoffs() == {}


def test_passing_faults_back_off_for_ever_without_using_up_a_builds_attempts(database):
    attempts = Attempts(database, "same", "boot", 100)
    times = [attempts.fail("work", "storage", "full").retry_at for _ in range(10)]
    assert [round(time - times[0], -2) for time in times] == [0, 100, 300, 700, 1500, 3100, 6300, 12700, 12700, 12700]
    assert not attempts.fail("work", "crash", "once").lasting


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_settings_are_read_as_utf_8_and_another_encoding_is_named(encoding, tmp_path):
    (path := tmp_path / "agent.toml").write_bytes('# für Köln\r\n\r\nplugins = ["/opt/é.so",]\r\n'.encode(encoding))
    if encoding.startswith("utf-8"):
        assert list(map(str, load_config(path).plugins)) == ["/opt/é.so"]
    else:
        with pytest.raises(JetfleetError, match=r"agent.toml is not text.*Save it as UTF-8"):
            load_config(path)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("cache_limit = 5", "did you mean 'cache_limit_mb'"), ("backend = cpu", "line 1"), ('python = "py"', "full path")],
)
def test_a_wrong_setting_is_named(text, complaint, tmp_path):
    (tmp_path / "agent.toml").write_text(text)
    with pytest.raises(JetfleetError, match=complaint):
        load_config(tmp_path / "agent.toml")


def test_a_reboot_forgets_only_what_a_reboot_mends(database):
    for kind in ("out_of_memory", "check_failed"):
        Attempts(database, "same", "boot", 1).fail(kind, kind, "")
    assert set(Attempts(database, "same", "next boot", 1).backoffs()) == {"check_failed"}


def test_a_sidecar_left_under_a_temporary_name_is_no_engine(database, tmp_path):
    layout, stray = Layout(tmp_path), engine(manifest(), platform())
    layout.create()
    (layout.plans / stray.plan).mkdir()
    (layout.plans / stray.plan / "plan").write_bytes(bytes(stray.size))
    (layout.engines / f".{stray.build}.json.tmp").write_text(stray.model_dump_json())
    assert Cache(layout, database).contents() == (frozenset(), ())
    assert list(layout.plans.iterdir()) == []


def test_a_power_cut_after_a_shortage_of_memory_is_not_the_last_attempt(database):
    attempts = Attempts(database, "same", "boot", 1)
    for _ in range(4):
        attempts.fail("work", "out_of_memory", "")
    assert not attempts.fail("work", "interrupted", "").lasting


@pytest.mark.parametrize("damaged", ["cat\n", "bat\ndog\n"])
def test_a_labels_file_that_is_damaged_is_no_longer_held(database, damaged, tmp_path):
    (layout := Layout(tmp_path)).create()
    (path := layout.files / hashlib.sha256(b"cat\ndog\n").hexdigest()).write_text("cat\ndog\n")
    cache = Cache(layout, database)
    cache.repair()
    assert cache.contents()[0] == {path.name}
    path.write_text(damaged)
    cache.repair()
    assert (cache.contents()[0], path.exists()) == (frozenset(), False)


def test_the_agent_shares_the_switch_lock_with_itself_and_no_application(tmp_path):
    ours, theirs = SwitchLock(tmp_path / "lock"), SwitchLock(tmp_path / "lock")
    with ours.taken(pytest.fail):
        with ours.taken(pytest.fail):
            assert not ours.held()
        assert theirs.held()
    assert not theirs.held()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_writes_nothing_into_another_users_state_folder(tmp_path):
    (layout := Layout(tmp_path)).create()
    os.chown(layout.identity, 1, 1)
    with pytest.raises(JetfleetError, match="sudo -u jetfleet"):
        layout.create()
