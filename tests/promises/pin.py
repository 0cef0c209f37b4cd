"""Add what is new to interface.txt, and store a small fleet for the newest schema if there is none.

That fleet's keys are made here, and guard nothing.
"""

import json
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path

from jetfleet_server.store.database import MIGRATIONS
from tests.promises.interface import documented, table
from tests.support import models
from tests.support.fleet import Device, Fleet, run, wait_for
from tests.support.operations import Helper, wheel
from tests.support.quality import score_and_capture

HERE = Path(__file__).parent
LEFT_OUT = ("run", "reserve", "current", "shown", "logs", "platform.json")


def pin_names():
    path = HERE / "interface.txt"
    parts = table(path.read_text().splitlines())
    for thing, words in documented().items():
        parts[thing] = parts.get(thing, set()) | words
    path.write_text("".join(" ".join([f"{thing}:", *sorted(parts[thing])]) + "\n" for thing in sorted(parts)))


def live_a_little(folder):
    fleet = Fleet(folder)
    fleet.configure(keep_days=36500)
    with fleet, fleet.site(folder) as site, ExitStack() as stack:
        device = site.enrol(Device(fleet, folder, "gate"), {"site": "berlin"})
        device.configure(capture=True)
        stack.enter_context(Helper(device, greet="print('hello')"))
        device.start()
        for factor in (2, 3):
            site.deploy(models.scaler(folder, factor), "--samples", models.npz(folder, **models.X), name="scaler")
        fleet.cli("infer", "gate", "scaler", models.npz(folder, **models.X))
        score_and_capture(fleet, device, folder)
        fleet.cli("device", "run", "greet", "--wait", "--note", "a reason")
        fleet.cli("model", "set", "squares", "--threshold", 0.5, "--select", "site=berlin")
        fleet.cli("agent", "push", wheel(folder, "9.0"))
        fleet.cli("job", "add", "door", "--model", "scaler", "--source", "camera", "--every", "1h")
        fleet.cli("alerts", "set", "hot", "--threshold", 90)
        fleet.cli("alerts", "silence", "offline", "--for", "300d")
        fleet.cli("operator", "create", "ci")
        wait_for(lambda: fleet.get("results?type=inference") and device.view()["jobs"])
        paths = ("rollouts", "models/scaler:1", "alert-rules", "duties", "results?type=inference", "audit?who=gate")
        paths += (
            "models/squares:1/comparison?before=squares:1",
            "captures",
            "capturing",
            "agent-releases",
            "thresholds/squares",
        )
        listings = {path: fleet.get(path) for path in paths}
        fleet.stop()
        device.infer("scaler", models.X)
    (folder / "listings.json").write_text(json.dumps(listings, indent=1))
    run("jetfleet_server", "server", "backup", folder / "backup.tar", "--dir", fleet.home)


def store(archive):
    def wanted(entry):
        entry.uname, entry.gname, entry.mtime = "", "", 0
        return None if Path(entry.name).name in LEFT_OUT else entry

    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "w:xz") as stored:
        live_a_little(Path(scratch))
        for name in ("server", "gate", "backup.tar", "listings.json"):
            stored.add(Path(scratch, name), name, filter=wanted)


if __name__ == "__main__":
    pin_names()
    if not (newest := HERE / f"stored-{max(MIGRATIONS.glob('versions/0*.py')).name[:4]}.tar.xz").exists():
        store(newest)
