"""The installer and the units under real systemd, from offline bundles, on x86-64 and on emulated aarch64."""

import os
import shutil
import ssl
import subprocess
import sys

import pytest

from tests.support import models
from tests.support.fleet import wait_for
from tests.support.machines import Machine, debian, from_conda, make_bundle
from tests.support.needs import ROOT, skip_for_want_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]

STATE = "/var/lib/jetfleet-agent"
DOCTOR = "runuser -u jetfleet -- jetfleet-agent doctor"
ASK = """/opt/jetfleet/current/bin/python -c '
import jetfleet_client, numpy
print(jetfleet_client.Client(reconnect_for=60).infer("{}", dict(x=numpy.ones((1, 4), "f")))["y"].sum())'"""
# With -0 this script is sys.executable, so that the processes which Python starts are emulated too.
EMULATED = """#!/bin/bash
exec /host/qemu -cpu cortex-a57 -L /host/aarch64 -0 "$0" "$(dirname "$(realpath "$0")")/python3.12" "$@"
"""


def variant(shared, name, setting):
    """Make another release, whose agent's unit has one more setting, and return the command that installs it."""
    subprocess.run(["cp", "-al", shared / "jetfleet", shared / name], check=True)
    text = (unit := shared / name / "jetfleet-agent.service").read_text()
    unit.unlink()
    unit.write_text(text.replace("[Service]\n", f"[Service]\n{setting}\n"))
    return f"/host/{name}/install"


@pytest.mark.xdist_group("systemd")
def test_the_life_of_a_device(site, shared, tmp_path):
    def answer():
        return machine.run(ASK.format(site.name)).strip()

    def releases():
        return machine.run("readlink /opt/jetfleet/current /opt/jetfleet/previous || true").split()

    def install(command, status=0):
        printed = machine.run(command, status, PIP_COMPILE="0")
        assert ("Installed" in printed) == (status == 0), printed
        return printed

    with Machine(debian(), tmp_path / "root", site.name, shared) as machine:
        first = "/host/jetfleet/install --from /host/bundle.tar.gz --cpu --token"
        spent = site.fleet.post("enrolment-tokens")
        site.fleet.cli("token", "revoke", spent["id"])
        assert "could not enrol" in install(f"{first} {spent['token']}", 1)
        assert "Nothing is wrong." in install(f"{first} {site.token()}")
        site.deploy(models.scaler(tmp_path, 2))
        assert answer() == "8.0"
        assert "could not enrol" in install(f"{first} {spent['token']} --force", 1)
        assert answer() == "8.0"

        machine.shut_down()
        machine.boot(read_only=[STATE])
        assert answer() == "8.0"
        wait_for(lambda: machine.run("systemctl is-active jetfleet-agent", None) == "active\n")
        assert "is not writable" in machine.run(DOCTOR, 1)
        machine.shut_down()
        machine.boot()

        (original,) = releases()
        install(variant(shared, "good", "Environment=RELEASE=2"))  # without --cpu
        assert (releases()[1], answer()) == (original, "8.0")
        before = releases()
        for name, setting in (("dead", "ExecStartPre=/bin/false"), ("frail", "RuntimeMaxSec=2")):
            assert f"Went back to {before[0]}" in install(variant(shared, name, setting), 1)
            assert (releases(), answer(), len(machine.run("ls /opt/jetfleet/releases").split())) == (before, "8.0", 2)
        site.deploy(models.scaler(tmp_path, 3))
        assert answer() == "12.0"

        machine.run("systemctl kill --signal KILL jetfleet-agent")
        assert "jetfleet-agent keeps restarting" in machine.run(DOCTOR, 1)
        machine.run("/host/jetfleet/install --uninstall --purge")
        assert not [path for path in machine.root.rglob("*jetfleet*") if "journal" not in str(path)]


@pytest.mark.xdist_group("systemd")
def test_the_clones_of_an_image_share_no_key(site, shared, tmp_path):
    site.push(models.scaler(tmp_path))
    install = "/host/jetfleet/install --cpu --token"
    with Machine(debian(), tmp_path / "image", "image", shared) as image:
        spent = site.fleet.post("enrolment-tokens")
        site.fleet.cli("token", "revoke", spent["id"])
        image.run(f"{install} {spent['token']}", 1, PIP_COMPILE="0")  # this leaves a key behind
        assert "The image is ready" in image.run(f"{install} {site.token(uses=2)} --first-boot")
        assert image.run(f"ls {STATE}/identity") == "token\n"
    with (
        Machine(image.root, tmp_path / "a", f"{site.name}-a", shared) as first,
        Machine(image.root, tmp_path / "b", f"{site.name}-b", shared) as second,
    ):
        wait_for(lambda: [d["online"] for d in site.fleet.get("devices", select=site.select[1])] == [True, True])
        assert len({clone.run(f"cat {STATE}/identity/device.key") for clone in (first, second)}) == 2
        assert "succeeded on 2 devices" in site.roll_out(site.name).stdout


def test_uv_is_fetched_with_neither_pip_nor_curl(tmp_path):
    configured = subprocess.run(
        [sys.executable, "-m", "pip", "config", "get", "global.index-url"], capture_output=True, text=True
    )
    index = os.environ.get("PIP_INDEX_URL") or configured.stdout.strip()
    variables = {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
    variables |= {"PIP_INDEX_URL": index} if index else {}
    with Machine(debian(), tmp_path / "root", "bare", ROOT) as machine:
        shutil.copy(ssl.get_default_verify_paths().cafile, machine.root / "etc/ssl/certs/ca-certificates.crt")
        machine.run("if command -v curl wget pip pip3; then exit 1; fi")
        assert "offline bundle" in machine.run("/host/systemd/install", 1, UV_OFFLINE="1", **variables)
        assert machine.run("/opt/jetfleet/uv/bin/uv --version").startswith("uv ")


def test_the_bundle_installs_and_serves_on_aarch64(site, tmp_path):
    if not (qemu := shutil.which("qemu-aarch64-static")):
        skip_for_want_of("qemu-user-static")
    root, shared, python = debian(), tmp_path / "shared", tmp_path / "python"
    libraries = from_conda("glibc-aarch64", "linux-aarch64", "sysroot_linux-aarch64=2.28", "libstdcxx", "libzlib")
    shutil.copytree(libraries / "aarch64-conda-linux-gnu/sysroot/lib64", shared / "aarch64/lib64", symlinks=True)
    for library in libraries.glob("lib/lib[sgz]*.so*"):
        shutil.copy(library, shared / "aarch64/lib64")
    (shared / "aarch64/lib").symlink_to("lib64")
    (shared / "aarch64/proc").mkdir()  # ONNX Runtime crashes on an x86 cpuinfo
    core = "processor\t: {}\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd07\n\n"
    (shared / "aarch64/proc/cpuinfo").write_text("".join(map(core.format, range(os.cpu_count()))))
    shutil.copy(qemu, shared / "qemu")
    shutil.copytree(from_conda("python-aarch64", "linux-aarch64", "python=3.12"), python, symlinks=True)
    (python / "bin/python3").unlink()
    (python / "bin/python3").write_text(EMULATED)
    (python / "bin/python3").chmod(0o755)
    make_bundle(shared / "bundle.tar.gz", python, "aarch64")

    with Machine(root, tmp_path / "root", site.name, shared) as machine:
        assert "Installed" in machine.run(
            f"/host/jetfleet/install --from /host/bundle.tar.gz --cpu --token {site.token()}"
        )
        site.deploy(models.scaler(tmp_path, 2))
        assert machine.run(ASK.format(site.name)).split()[-1] == "8.0"
    assert site.fleet.get(f"devices/{site.name}")["platform"]["machine"] == "aarch64"
