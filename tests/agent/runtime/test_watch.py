from contextlib import closing

from jetfleet_agent.config import Config
from jetfleet_agent.runtime.launcher import Launcher
from jetfleet_agent.runtime.watch import PlatformWatch
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.outbox import Outbox


def test_a_routine_probe_waits_for_the_build_to_end_but_one_after_a_change_does_not(tmp_path):
    (layout := Layout(tmp_path)).create()
    config, probes = Config(backend="cpu", host_root=tmp_path).model_copy(update={"probe_interval_s": 0}), []
    with closing(Database(layout.database)) as database:
        watch = PlatformWatch(layout, config, Launcher(layout.run, config), Outbox(database, 1 << 20))
        for moment, building in (("building", True), ("changed", True), ("idle", False)):
            watch.on_probe = lambda moment=moment: probes.append(moment)
            watch.blocker(building)
            if moment == "changed":
                watch.doubt()
            watch.probe_if_due()
    assert probes == ["changed", "idle"]


def test_a_change_during_a_probe_is_probed_again_before_anything_is_built(tmp_path, monkeypatch):
    (layout := Layout(tmp_path)).create()
    config = Config(backend="cpu", host_root=tmp_path)
    with closing(Database(layout.database)) as database:
        watch = PlatformWatch(layout, config, Launcher(layout.run, config), Outbox(database, 1 << 20))
        for changes_meanwhile in (True, False):
            during = watch.doubt if changes_meanwhile else lambda: None
            monkeypatch.setattr(
                "jetfleet_agent.runtime.watch.discover", lambda *_, during=during: during() or watch.probed
            )
            watch.doubt()
            watch.probe_if_due()
            assert ("Looking at what changed" in str(watch.blocker(building=True))) == changes_meanwhile
