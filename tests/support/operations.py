"""Releases of the agent to push, and the root helper without systemd."""

import os
import re
import sys
import threading
import zipfile
from contextlib import AbstractContextManager

from tests.support.fleet import Daemon


def wheel(folder, version, original=None, appended=None):
    """Copy a wheel under another version, with text appended to some files. With no original, it is only metadata."""
    path, appended = folder / f"jetfleet-{version}-py3-none-any.whl", appended or {}
    files = {"jetfleet-0.dist-info/METADATA": b"Name: jetfleet\nVersion: 0\n"}
    if original:
        with zipfile.ZipFile(original) as source:
            files = {name: source.read(name) for name in source.namelist()}
    assert appended.keys() <= files.keys()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name, content in files.items():
            if ".dist-info/" in name:
                content = re.sub(rb"(?m)^Version: .*", f"Version: {version}".encode(), content)
                content = re.sub(rb"jetfleet-[\w.]+\.dist-info", f"jetfleet-{version}.dist-info".encode(), content)
            renamed = re.sub(r"^jetfleet-[\w.]+\.dist-info", f"jetfleet-{version}.dist-info", name)
            target.writestr(renamed, content + f"\n{appended[name]}\n".encode() if name in appended else content)
    return path


class Helper(Daemon, AbstractContextManager):
    """Starts the real helper when its path unit would. Give it no action that reboots: it would reboot this machine."""

    def __init__(self, device, **actions):
        settings = device.state / "agent.toml"
        log = device.log_path.with_suffix(".helper")
        super().__init__(log, "jetfleet_agent", "helper", "--state-dir", device.state, "--settings", settings)
        self.device, self.folder, self.paused = device, log.with_suffix(".root"), threading.Lock()
        self._ran, self._done = log.with_suffix(".ran"), threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self.folder.mkdir()
        self._ran.touch()
        note = f"print(file=open({str(self._ran)!r}, 'a'), flush=True)"
        commands = {name: {"command": [sys.executable, "-c", f"{note}; {code}"]} for name, code in actions.items()}
        device.configure(helper_dir=self.folder, actions=commands)
        for path in (device.state, settings):
            os.chmod(path, path.stat().st_mode & ~0o022)

    @property
    def runs(self):
        """How many times any action has begun."""
        return len(self._ran.read_text())

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        assert "Traceback" not in self.log, self.log

    def once(self):
        self.launch()
        return self.process.wait()

    def cut_off(self):
        """Kill it if it runs. It is then started again, as at a boot."""
        if self.process and self.process.poll() is None:
            self.process.kill()

    def _watch(self):
        is_due = True
        while not self._done.wait(0.05):
            if is_due or (self.device.state / "run/helper-request").exists():
                with self.paused:
                    is_due = self.once() < 0
