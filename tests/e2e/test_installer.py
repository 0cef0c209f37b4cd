"""The installer and the units. It runs for real, in a mount namespace where the system's folders are overlays."""

import configparser
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.needs import ROOT, skip_for_want_of

UNITS = sorted((ROOT / "systemd").glob("*.service"))


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_units_verify_and_are_confined(unit, tmp_path):
    if not shutil.which("systemd-analyze"):
        skip_for_want_of("systemd-analyze")
    for other in UNITS:  # verify wants the programs to exist
        (tmp_path / other.name).write_text(
            re.sub(r"/opt/[\w/-]+/bin", os.path.dirname(sys.executable), other.read_text())
        )
    verified = subprocess.run(["systemd-analyze", "verify", tmp_path / unit.name], capture_output=True, text=True)
    assert (verified.returncode, [line for line in verified.stderr.splitlines() if "jetfleet" in line]) == (0, [])
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(unit)
    if unit.stem == "jetfleet-helper":  # it runs the owner's commands as root, so only root may choose its program
        assert settings["Service"]["ExecStart"].startswith("/opt/jetfleet/helper/")
        return
    assert settings["Service"]["User"].startswith("jetfleet")
    assert (settings["Service"]["Type"], settings["Service"]["ProtectSystem"]) == ("notify", "strict")


SANDBOX = """
set -eu
mount -t tmpfs none "$SCRATCH"
for folder in etc opt usr var; do
  mkdir "$SCRATCH/$folder" "$SCRATCH/$folder.work"
  mount -t overlay none -o "lowerdir=/$folder,upperdir=$SCRATCH/$folder,workdir=$SCRATCH/$folder.work" "/$folder"
done
mount -t tmpfs none /run
mkdir /opt/a-python
mount --bind "$PYTHON_HOME" /opt/a-python
export LD_LIBRARY_PATH=/opt/a-python/lib PIP_COMPILE=0
"""

LIFE_OF_A_DEVICE = """
install() { "$SCRATCH/checkout/systemd/install" --no-pycuda "$@"; }
state=/var/lib/jetfleet-agent
mkdir "$SCRATCH/checkout"
cp -r agent protocol server systemd pyproject.toml README.md "$SCRATCH/checkout"

install --python /opt/a-python/bin/python3 --token "$TOKEN" --first-boot
first=$(readlink /opt/jetfleet/current)
[ ! -e $state/identity/identity.json ]
first_boot=$(sed -n 's/^ExecStartPre=//; T; s/[$][$]/$/g; p' /etc/systemd/system/jetfleet-agent.service)
runuser -u jetfleet -- sh -c "cd / && $first_boot"
runuser -u jetfleet -- sh -c "cd / && $first_boot"
[ ! -e $state/identity/token ]
rm -r /run/jetfleet
systemd-tmpfiles --create /etc/tmpfiles.d/jetfleet.conf
[ "$(stat -Lc %U:%a $state/run)" = jetfleet:750 ]
[ "$(stat -c %U:%a $state/identity/device.key)" = jetfleet:600 ]
[ "$(systemctl is-enabled jetfleet-agent jetfleet-runtime | sort -u)" = enabled ]
systemd-analyze verify /etc/systemd/system/jetfleet-agent.service
if /opt/jetfleet/current/bin/python -c 'import fastapi' 2>/dev/null; then exit 1; fi
/opt/jetfleet/current/bin/jetfleet server run 2>&1 | grep 'install leaves out'

install --token "$TOKEN" | grep 'already enrolled'
key=$(cat $state/identity/device.crt)
install --token "$SECOND_TOKEN" --force --id "$SECOND_ID"
[ "$(cat $state/identity/device.crt)" != "$key" ]
grep "$SECOND_ID" /var/lib/jetfleet-helper/trust.json
[ "$(readlink /opt/jetfleet/current)" = "$first" ]

sed -i 's/^version = .*/version = "99"/' "$SCRATCH/checkout/pyproject.toml"
chown root:root /etc/jetfleet /etc/jetfleet/agent.toml
chmod a+rX /etc/jetfleet /etc/jetfleet/agent.toml
install
useradd -G jetfleet an-application
runuser -u jetfleet -- cat $state/agent.toml
if runuser -u an-application -- cat $state/agent.toml; then exit 1; fi
[ "$(stat -Lc %U:%G:%a $state/agent.toml)" = root:jetfleet-agent:640 ]
[ "$(/usr/local/bin/jetfleet-agent --version)" = 99 ]
install --undo
[ "$(readlink /opt/jetfleet/current)" = "$first" ]

install --uninstall
[ ! -e /opt/jetfleet ]
[ ! -e /etc/systemd/system/multi-user.target.wants/jetfleet-agent.service ]
[ -e $state/identity/identity.json ]
install --uninstall --purge
[ ! -e $state ]
"""


@pytest.mark.timeout(500)
def test_first_boot_repeat_upgrade_undo_and_uninstall(site, tmp_path):
    variables = {"SCRATCH": str(tmp_path), "PYTHON_HOME": sys.base_prefix, "TOKEN": site.token()}

    variables |= {"SECOND_TOKEN": site.token(), "SECOND_ID": f"{site.name}-again"}

    def in_sandbox(script):
        command = ["unshare", "--mount", "--propagation", "private", "bash", "-xc", SANDBOX + script]
        return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)

    if os.geteuid() or not shutil.which("systemd-analyze") or in_sandbox("").returncode:
        skip_for_want_of("root, systemd and overlay mounts")
    done = in_sandbox(LIFE_OF_A_DEVICE)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert len(site.fleet.get("devices", select=site.select[1])) == 2
