"""Throwaway Debian 12 machines with real systemd as PID 1. Each has its own namespaces, but the host's network."""

import fcntl
import os
import platform
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.fleet import wait_for
from tests.support.needs import ROOT, skip_for_want_of

KEPT = ROOT / ".services"
# The kernel is the host's, so nothing in the machine may set its clock, modules, parameters or network.
WITHOUT = "-sys_time,-sys_module,-sys_boot,-sys_rawio,-net_admin,-syslog,-audit_control,-audit_read"
MASKED = ("systemd-sysctl", "systemd-binfmt", "systemd-modules-load", "systemd-random-seed", "systemd-pstore")
BOOT = f"""
mount --rbind "$1" "$1"
cd "$1"
mount -t proc none proc
mount -o bind,ro proc/sys proc/sys
mount -t sysfs -o ro none sys
mount -t cgroup2 none sys/fs/cgroup
for folder in dev run; do mount -t tmpfs -o mode=755 none $folder; done
for node in null zero random urandom; do cp -a /dev/$node dev; done
mkdir -p host run/old
mount -o bind,ro "$2" host
cp -L /etc/resolv.conf etc
for folder in ${{@:3}}; do mount -o bind,ro ./$folder ./$folder; done
pivot_root . run/old
umount -l /run/old
exec setpriv --bounding-set {WITHOUT} env -i container=test /lib/systemd/systemd
"""


def cgroups():
    return next((Path(p.mountpoint) for p in psutil.disk_partitions(all=True) if p.fstype == "cgroup2"), None)


def kept(name, make):
    """Return a folder that is made once, and kept between runs."""
    KEPT.mkdir(exist_ok=True)
    with (KEPT / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another worker may be making it
        if not (folder := KEPT / name).exists():
            make(draft := KEPT / f"{name}.{os.getpid()}")
            draft.rename(folder)
    return folder


def debian():
    """Return a root that has systemd and a bare Python, and neither pip nor curl, as a stock JetPack image does."""
    if os.geteuid() or not (shutil.which("debootstrap") and cgroups()):
        skip_for_want_of("root, debootstrap and cgroup2")

    def make(root):
        query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
        mirror = subprocess.check_output(query, text=True).split()[0]
        packages = "--include=systemd,dbus,python3,ca-certificates"
        command = ["unshare", "--mount", "debootstrap", "--variant=minbase", packages, "bookworm", root, mirror]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        shutil.rmtree(root / "var/cache/apt")
        shutil.rmtree(root / "etc/systemd/system/timers.target.wants")
        for unit in (*(f"{name}.service" for name in MASKED), "getty.target", "proc-sys-fs-binfmt_misc.automount"):
            (root / "etc/systemd/system" / unit).symlink_to("/dev/null")

    return kept("debian", make)


def from_conda(name, platform, *packages):
    if not shutil.which("micromamba"):
        skip_for_want_of("micromamba")
    command = ["micromamba", "create", "-qy", "-c", "conda-forge", "--platform", platform, *packages, "-p"]
    return kept(name, lambda folder: subprocess.run([*command, folder], check=True, stdout=subprocess.DEVNULL))


def make_bundle(file, python, machine):
    command = [ROOT / "systemd/bundle", "--cpu", "--machine", machine, "--python", python, file]
    subprocess.run(
        command, check=True, env=os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    )
    subprocess.run(["tar", "-xf", file, "-C", file.parent], check=True)
    file.parent.chmod(0o755)


def with_bundle(folder):
    """Fill a folder that machines will share with this checkout's bundle, packed and unpacked."""
    if platform.machine() != "x86_64":
        skip_for_want_of("an x86-64 host")
    debian()
    make_bundle(folder / "bundle.tar.gz", from_conda("python-x86_64", "linux-64", "python=3.12"), "x86_64")
    return folder


class Machine:
    """A copy of a root under another host name. `shared` appears in it as /host."""

    def __init__(self, original, root, name, shared):
        self.root, self.name, self._shared, self._process = root, name, shared, None
        subprocess.run(["cp", "-a", original, root], check=True)
        (root / "etc/hostname").write_text(name)
        (root / "etc/hosts").write_text(f"127.0.0.1 localhost {name}\n")

    def __enter__(self):
        return self.boot()

    def __exit__(self, kind, *_):
        if kind and self._process:
            print(self.run("journalctl -b --no-pager -n 80 -u 'jetfleet*'", status=None))
        self.shut_down()

    def boot(self, read_only=()):
        (cgroup := cgroups() / f"jetfleet-test-{secrets.token_hex(4)}").mkdir()
        enter = ["sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "-"]
        unshare = ["unshare", "--cgroup", "--mount", "--pid", "--uts", "--ipc", "--fork"]
        command = [*enter, *unshare, "bash", "-ec", BOOT, "-", self.root, self._shared, *read_only]
        self._cgroup, self._process = (
            cgroup,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True),
        )

        def is_up():
            assert self._process.poll() is None
            return (cgroup / "init.scope").exists() and "active" in self.run(
                "systemctl is-active dbus basic.target", None
            ).split()

        wait_for(is_up, f"{self.name} to boot")
        return self

    def run(self, script, status=0, **variables):
        """Run a script as root, and return all that it prints."""
        command = ["nsenter", "--all", "--target", str(self._init().pid), "setpriv", "--bounding-set", WITHOUT]
        environment = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"} | variables
        done = subprocess.run(
            [*command, "bash", "-ec", f"exec 2>&1; {script}"], env=environment, capture_output=True, text=True
        )
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done.stdout

    def shut_down(self):
        if not self._process:
            return
        with suppress(IndexError, psutil.NoSuchProcess, subprocess.TimeoutExpired):
            self._init().send_signal(signal.SIGRTMIN + 4)  # systemd's signal to power off
            self._process.wait(60)
        self.lose_power()

    def is_off(self):
        return self._process.poll() is not None

    def lose_power(self):
        """End every process at once. What they had written but not synced survives, unlike in a real power cut."""
        (self._cgroup / "cgroup.kill").write_text("1")
        self._process.wait()
        wait_for(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(folder)
        self._process = None

    def _init(self):
        return psutil.Process(self._process.pid).children()[0]
