"""Every command of `jetfleet` but the demo, against a server in this process and one real agent."""

import re
import shlex
import threading
from contextlib import closing
from pathlib import Path

import pytest

from jetfleet_protocol.program import installed_version
from jetfleet_server.store.database import Database
from jetfleet_server.store.tables.base import Fleet
from tests.promises.interface import commands, openapi
from tests.support import models, testsets
from tests.support.fleet import InProcessFleet, wait_for
from tests.support.frames import LABELS, spotter
from tests.support.operations import Helper, wheel
from tests.support.receiver import receiver

pytestmark = pytest.mark.xdist_group("commands")
# The least role, the command, and what it prints. With "+", a change also works while a restored server is held.
SESSION = [
    ("viewer", "status", "3 devices: 1 online"),
    ("viewer", "dashboard", "/sign-in/"),
    ("operator", "token create --label site=lab", "Good for 1 device"),
    ("viewer", "token list", "site=lab"),
    ("operator", "token revoke {token}", "has ended"),
    ("operator", "device label {device} site=lab", "site=lab"),
    ("operator", "model push {first} --name m --samples {samples}", "Pushed m:1"),
    ("viewer", "model list", "m:1"),
    ("viewer", "model show m", "1 real sample"),
    ("viewer", "model check m", "yes"),
    ("operator", "rollout start m --dry-run", "m:1 to 3 devices"),
    ("operator+", "device revoke --select id={third} --yes", "Revoked"),
    ("operator+", "device revoke {spare}", "is revoked"),
    ("operator", "rollout start m --wait", "succeeded on 1 device"),
    ("operator", "rollout start m --wait", "Rollout 1 of m:1 was already started with these settings"),
    ("operator", "infer {device} m {samples}", "m:1 on {device} answered"),
    ("operator", "model push {second} --name m --samples {samples}", "Pushed m:2"),
    ("operator", "rollout start m:2 --stage", "Rollout 2 of m:2 started"),
    ("viewer", "rollout wait 2 --staged", "is staged"),
    ("operator", "rollout pause 2", "is paused"),
    ("operator", "rollout resume 2", "is staged"),
    ("operator", "rollout approve 2", "error: The rollout is staged, and `approve` does not apply"),
    ("operator", "rollout activate 2 --wait", "succeeded on 1 device"),
    ("operator", "rollout rollback 2 --wait", "is rolled back"),
    ("operator", "rollout start m:2 --stage", "Rollout 3 of m:2 started"),
    ("operator", "rollout cancel 3", "is cancelled"),
    ("viewer", "rollout list", "rolled_back"),
    ("viewer", "rollout show 2", "Asked for a rollback"),
    ("operator", "rebuild m --wait", "succeeded on 1 device"),
    ("operator", "device run greet --dry-run", "the action greet to 1 device"),
    ("operator", "device run greet --wait", "hello"),
    ("admin", "agent push {wheel}", "Pushed agent {agent}"),
    ("viewer", "agent list", "wheel"),
    ("operator", "agent upgrade {agent} --dry-run", "agent {agent} to 1 device"),
    ("admin", "agent upgrade {agent} --wait", "It runs this version already"),
    ("viewer", "device list", "m:1 serving"),
    ("viewer", "device show {device}", "serves from a rebuilt engine"),
    ("operator+", "device logs {device}", "Building m:1"),
    ("viewer", "platforms", "m:1"),
    ("viewer", "results --type inference", "[2.0, 4.0, 6.0, 8.0]"),
    ("operator", "device pin {device} m", "keeps m as now"),
    ("operator", "device unpin {device}", "follows rollouts again"),
    ("operator", "job add door --model m --source camera --every 1h", "assigned to 1 device"),
    ("operator", "model report m --sample 5%", "come from 1 device: 5%"),
    ("viewer", "job list", "every 1 h"),
    ("operator", "model report m --off", "only summaries"),
    ("operator", "job remove door", "Removed job door"),
    ("operator", "model push {spotter} --name s --task yolov8 --labels {labels} --test-set {set}", "mAP50"),
    ("operator", "model set s --threshold 0.5", "change on 1 device"),
    ("viewer", "model set s", "0.5"),
    ("viewer", "device history {device} --since today", "threshold of s: 0.5"),
    ("operator", "device label --select id={device} rack=7", "rack=7"),
    ("operator", "model score s:1", "mAP50"),
    ("viewer", "model compare s:1 s:1", "mAP50"),
    ("operator", "model capture s --per-day 3", "at most 3 a day"),
    ("operator", "model capture s --off", "capture no more"),
    ("viewer", "captures list", "No captures"),
    ("viewer", "captures export {export} --model s", "error: There are no such captures"),
    ("operator+", "captures delete --model s", "Deleted 0 captures"),
    ("operator+", "alerts set hot --threshold 70", "70 °C"),
    ("viewer", "alerts rules", "every device"),
    ("operator+", "alerts reset hot", "The rule is removed"),
    ("operator+", "alerts silence offline --reason moving", "Silence 1"),
    ("viewer", "alerts silences", "moving"),
    ("operator+", "alerts unsilence 1", "is over"),
    ("viewer", "alerts --select id={device}", "No alerts"),
    ("admin+", "webhook add ops {url}", "whsec_"),
    ("admin+", "webhook test ops", "took the test"),
    ("viewer", "webhook list", "127.0.0.1"),
    ("admin+", "webhook remove ops", "is removed"),
    ("admin+", "operator create ci", "jfo_"),
    ("admin+", "operator renew ci", "jfo_"),
    ("admin+", "operator revoke ci", "is revoked"),
    ("admin+", "operator list", "revoked"),
    ("operator", "model undeploy m --yes --wait", "Undeployed m: no selected device serves it"),
    ("operator", "model prune --keep 2", "Every version is in use, or among its model's latest 2"),
    ("viewer", "recovery show", "The server is at work"),
    ("admin+", "recovery adopt", "0 ahead of it"),
    ("admin+", "recovery override --yes", "0 ahead of it"),
    ("admin+", "audit", "Roll back rollout 2"),
]
ON_THE_SERVER = [
    ("server init --dir {other} --host example", "Made a server"),
    ("server backup {backup} --dir {other}", "It holds the fleet's keys"),
    ("server restore {backup} --dir {restored}", "Restored into"),
    ("server admin --dir {other}", "The new token is in"),
    ("server keys rotate signing --dir {other}", "Made."),
    ("server keys show --dir {other}", "Older keys: signing-0001.key"),
    ("server keys retire --dir {other}", "Retired."),
    ("server keys for-broker {restored} --dir {other}", "error: server.toml names no outside broker"),
    ("server move --dir {other}", "error: server.toml names nowhere to move to"),
    ("server run --dir {home}", "error: Another server"),
    ("login {address} --ca {home}/ca.crt --token wrong", "error: The server does not know this operator token"),
]
ROLES = ("viewer", "operator", "admin")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Yield the fleet, and the values that stand in the commands."""
    folder = tmp_path_factory.mktemp("commands")
    with (
        InProcessFleet(folder) as fleet,
        fleet.site(folder) as site,
        receiver() as (url, _),
        Helper(site.enrolled_device(), greet="print('hello')") as helper,
    ):
        values = {name: folder / name for name in ("other", "backup", "restored", "labels", "export")}
        values["labels"].write_text("\n".join(LABELS))
        values |= {"spotter": spotter(folder), "set": testsets.yolo(folder / "set", 3)}
        values |= {"agent": installed_version(), "wheel": wheel(folder, installed_version())}
        values |= {"device": helper.device.start().id, "spare": site.enrolled_device().id, "url": url}
        values["third"] = site.enrolled_device().id
        values |= {"first": models.scaler(folder, 2), "second": models.scaler(folder, 3)}
        values |= {"samples": models.npz(folder, **models.X), "token": fleet.post("enrolment-tokens")["id"]}
        yield fleet, values | {"home": fleet.home, "address": fleet.operator["url"]}


def said(server, line, fails=False):
    fleet, values = server
    done = fleet.cli(*(word.format(**values) for word in shlex.split(line)), status=int(fails))
    return done.stdout + done.stderr


def test_each_command_from_a_push_to_an_answer_and_a_rollback(server):
    fleet, values = server
    for _, line, expected in SESSION:
        if line.startswith(("results", "device show")):  # records follow the status
            wait_for(lambda line=line, expected=expected: expected in said(server, line), line)
        else:
            assert expected.format(**values) in said(server, line, expected.startswith("error")), line
    logged = {entry["action"] for entry in fleet.get("audit", who="admin", limit=1000)}
    changes = [
        f"{method.upper()} {re.sub(r'{.*?}', '[^/]+', path)}"
        for path, methods in openapi()["paths"].items()
        for method in methods.keys() - {"get"}
        if not path.endswith(("/clones", "/enrolments", "/sign-in-links", "/timing-caches"))
    ]
    assert [change for change in changes if not any(re.fullmatch(change, action) for action in logged)] == []


@pytest.mark.parametrize("role", ROLES[:2])
def test_each_command_needs_its_role(server, role, monkeypatch):
    fleet, _ = server
    settings = Path(fleet.env["JETFLEET_CONFIG"])
    token = fleet.post("operators", name=role, role=role)["token"]
    (own := settings.with_name(f"as-{role}.toml")).write_text(
        settings.read_text().replace(fleet.operator["token"], token)
    )
    monkeypatch.setitem(fleet.env, "JETFLEET_CONFIG", str(own))
    for needed, line, _ in SESSION:
        line = line.replace("{third}", "{device}")  # a selector must match a device
        if ROLES.index(role) < ROLES.index(needed.rstrip("+")):
            assert f"This needs the role {needed.rstrip('+')}" in said(server, line, fails=True), line


def test_a_held_server_refuses_each_change_but_those_that_cannot_wait(server):
    fleet, _ = server
    with closing(Database(fleet.home / "server.db")) as database, database.write() as session:
        session.get_one(Fleet, 1).held = True
    for needed, line, _ in SESSION:
        if needed in ("operator", "admin"):
            assert "Run `jetfleet recovery show`" in said(server, line, fails=True), line
    assert "Silence" in said(server, "alerts silence hot")
    assert "is revoked" in said(server, "device revoke {spare}")
    assert "jfo_" in said(server, "operator create after-the-restore")
    assert "is at work" in said(server, "recovery adopt")


def test_the_commands_that_work_on_the_servers_folder(server, monkeypatch):
    # These two would change the signal handlers and the logging of the test's own process.
    monkeypatch.setattr("jetfleet_server.cli.server.stop_on_signals", threading.Event)
    monkeypatch.setattr("jetfleet_server.cli.server.start_logging", lambda: None)
    for line, expected in ON_THE_SERVER:
        assert expected in said(server, line, expected.startswith("error")), line


@pytest.mark.parametrize(
    "line",
    [
        "rollout start m --timeout 1m",
        "rollout start m --dry-run --wait",
        "rollout pause 1 --timeout 1m",
        "model undeploy m --dry-run --wait",
        "results --format csv --json",
        "device pin a m --max-slowdown 3",
    ],
)
def test_a_flag_that_would_be_ignored_is_wrong_usage(server, line):
    assert line.rpartition("--")[2].split()[0] in server[0].cli(*line.split(), status=2).stderr


def test_no_command_is_left_out():
    lines = [f"jetfleet {line} " for *_, line, _ in (*SESSION, *ON_THE_SERVER)]
    leaves = [" ".join(words) for words, command in commands() if not getattr(command, "commands", None)]
    untried = [name for name in leaves if not any(line.startswith(f"{name} ") for line in lines)]
    assert [name for name in untried if not name.startswith("jetfleet-agent")] == ["jetfleet demo"]
