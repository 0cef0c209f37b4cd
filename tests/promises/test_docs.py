"""The manual against the product."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jetfleet_agent.config import Config as AgentConfig
from jetfleet_server.core.config import Config as ServerConfig
from tests.promises.interface import commands, flags, openapi
from tests.support import models
from tests.support.needs import ROOT
from tests.support.ports import reserved_ports
from tests.support.services import end

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text())


@each_page
def test_its_commands_and_flags_exist(page):
    known = dict(commands())
    code = [*blocks(page), *re.findall(r"`([^`\n]+)`", page.read_text())]
    for line in re.findall(r"(?m)(?:^|&& |bin/|-u \S+ )(jetfleet(?:-agent)? [a-z][^#&|>\n]*)", "\n".join(code)):
        words = line.split()
        path = max((path for path in known if tuple(words[: len(path)]) == path), key=len)
        rest = words[len(path) :]
        assert not (getattr(known[path], "commands", None) and rest and rest[0][0] != "-"), line
        assert set(re.findall(r"(?<!\S)\[?(--[\w-]+)", line)) <= set(flags(known[path])), line


@each_page
def test_its_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor


def test_every_setting_is_described():
    text = (ROOT / "docs/configuration.md").read_text()
    assert [
        key for key in (*AgentConfig.model_fields, *ServerConfig.model_fields) if not re.search(rf"`\[?{key}\b", text)
    ] == []


def test_every_error_text_in_troubleshooting_is_the_products():
    source = "".join(
        path.read_text() for part in ("agent", "protocol", "server") for path in (ROOT / part).rglob("*.py")
    )
    quoted = re.findall(r"(?m)^\| `([^`]+)`", (ROOT / "docs/troubleshooting.md").read_text())
    assert quoted
    assert [text for text in quoted if not all(part in source for part in text.split(" ... "))] == []


def test_the_readmes_own_fleet(tmp_path):
    """But for the install, the host and ports, the soak, and an agent in place of the installer."""
    server, _, operator = blocks(ROOT / "README.md")[1:4]
    ports = "--https-port {} --mqtt-port {}".format(*reserved_ports(2))
    script = server.partition("\n")[2].replace("--host fleet.example.com", f"--bind 127.0.0.1 {ports}")
    script = script.replace("jetfleet token", "until jetfleet status; do sleep 1; done\njetfleet token").rstrip()
    script += " | jetfleet-agent enroll -\njetfleet-agent run &\n" + operator.replace("--wait", "--soak 1s --wait")
    models.scaler(tmp_path).rename(tmp_path / "model.onnx")
    models.npz(tmp_path, **models.X).rename(tmp_path / "samples.npz")
    (tmp_path / "agent").mkdir()
    (tmp_path / "agent/agent.toml").write_text('backend = "cpu"\nhttp = false\n')
    env = {"JETFLEET_SERVER_DIR": "server", "JETFLEET_STATE_DIR": "agent", "HOME": str(tmp_path)}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (tmp_path / "log").open("w") as log:
        script = f"trap 'kill $(jobs -p); wait' EXIT\n{script}"
        shell = subprocess.Popen(["bash", "-ec", script], cwd=tmp_path, env=os.environ | env, stdout=log, stderr=log)
    try:
        assert shell.wait(200) == 0, (tmp_path / "log").read_text()
    finally:
        end(shell)
    assert "Rollout 1 of detector:1 succeeded on 1 device" in (tmp_path / "log").read_text()


def test_every_route_is_described():
    routes = [route for methods in openapi()["paths"].values() for route in methods.values()]
    assert len(routes) > 50
    assert [route["operationId"] for route in routes if not route.get("description")] == []
