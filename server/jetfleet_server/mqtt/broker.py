"""Mosquitto as the server's child, with generated configuration."""

import logging
import os
import pwd
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from jetfleet_protocol import topics
from jetfleet_protocol.encoding import MAX_PACKET_BYTES
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.link import reconnect_delay
from jetfleet_protocol.messages import Records
from jetfleet_protocol.program import Rarely
from jetfleet_protocol.storage import write_atomically
from jetfleet_server.core.config import Config
from jetfleet_server.core.cpu_affinity import use_all_cores
from jetfleet_server.core.home import Home

log = logging.getLogger(__name__)

RULES = f"""\
user {topics.SERVER_IDENTITY}
topic readwrite {topics.ROOT}/#

pattern write {topics.up_from("%u")}
pattern read {topics.down("%u")}
pattern read {topics.everyone()}
"""

# A resumed TLS session skips the check for a revoked certificate, and Mosquitto has no setting against that.
# TLS 1.3 resumes only from tickets, so OpenSSL is told to issue none.
OPENSSL_SETTINGS = b"""\
openssl_conf = init
[init]
ssl_conf = ssl
[ssl]
system_default = defaults
[defaults]
MinProtocol = TLSv1.3
Options = -SessionTicket
NumTickets = 0
"""
# On these links most connections end without a goodbye; and the topic for everyone names no device on purpose.
EXPECTED_COMPLAINTS = ("unexpected eof", "does not contain '%c' or '%u'")

RULES_FAILED = ("acl", "crl", "revocation")

# Runs in the child before it becomes Mosquitto, because preexec_fn is unsafe in a process with threads.
# It dies with the server, or it would keep the port; and the usual soft limit would cap it at 1,017 devices.
PROLOGUE = """\
import ctypes, os, resource, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGKILL)
hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 17), hard))
os.execv(sys.argv[1], sys.argv[1:])
"""


def remedy_for(complaint: str, folder: Path) -> str:
    """Say what to do about a broker that does not start. It runs as the user who has just written its files."""
    if not any(text in complaint.lower() for text in ("unable to open", "permission denied", "unable to load")):
        return "It needs Mosquitto 2.0 or later."
    return (
        f"Ubuntu's AppArmor profile may keep it from reading {folder}. Add the line `{folder}/** r,` to "
        "/etc/apparmor.d/local/mosquitto, and run `sudo systemctl reload apparmor`."
    )


def find_mosquitto(configured: Path | None = None) -> str:
    # Debian installs it off an ordinary user's PATH.
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"])
    if found := shutil.which(configured or "mosquitto", path=path):
        return str(found)
    raise JetfleetError(
        f"Mosquitto is not {f'at {configured}' if configured else 'installed'}.",
        "Run `sudo apt install mosquitto`, or give its path as `mosquitto` in server.toml.",
    )


class Broker:
    def __init__(self, home: Home, config: Config, listener: tuple[Path, Path], authorities: str) -> None:
        self.last_log_line = ""
        self.most_bytes = max(1 << 30, psutil.virtual_memory().total // 4)
        self._program = find_mosquitto(config.mosquitto)
        self._configuration, self._revoked, rules, trusted = (
            home.run / name for name in ("mosquitto.conf", "revoked.crl", "topics.acl", "authorities.crt")
        )
        self._openssl = home.run / "openssl.cnf"
        self._files = {trusted: authorities.encode(), self._openssl: OPENSSL_SETTINGS}
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_running, name="broker", daemon=True)
        self._rules = rules
        records = topics.up("+", Records.kind)
        self._rules_text = RULES + "".join(
            f"\nuser {reader}\ntopic read {records}\ntopic deny {topics.up_from(reader)}\n"
            f"topic deny {topics.everyone()}\n"  # the patterns hold for every user
            for reader in map(topics.reader, config.readers)
        )
        settings = {
            "user": pwd.getpwuid(os.geteuid()).pw_name,  # or root would become a user that cannot read the keys
            "persistence": "false",
            "retain_available": "false",
            "allow_anonymous": "false",
            "acl_file": rules,
            "set_tcp_nodelay": "true",
            "max_packet_size": MAX_PACKET_BYTES,
            "max_queued_messages": 50_000,
            "max_queued_bytes": 4 * MAX_PACKET_BYTES,
            "log_dest": "stderr",
            "log_timestamp": "false",
            "connection_messages": "false",
            "listener": f"{config.mqtt_port} {config.bind}",
            "tls_version": "tlsv1.3",
            "cafile": trusted,
            "certfile": listener[0],
            "keyfile": listener[1],
            "crlfile": self._revoked,
            "require_certificate": "true",
            "use_identity_as_username": "true",
            "use_username_as_clientid": "true",  # or any device could evict another by claiming its id
        }
        text = "".join(f"{key} {value}\n" for key, value in settings.items())
        self._files[self._configuration] = f"{text}log_type error\nlog_type warning\n".encode()

    def __enter__(self) -> "Broker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._stopping.set()
            if self._process:
                self._process.kill()  # it holds nothing worth saving
        self._thread.join()

    def bar(self, revocation_list: bytes, silenced: Sequence[str]) -> None:
        """Write the rules and reload them; call it once before the start too.

        A reload silences live connections, and ends none.
        """
        denials = "".join(f"\nuser {topics.identity(name)}\ntopic deny #\n" for name in silenced)
        with self._lock:
            self._files |= {self._revoked: revocation_list, self._rules: (self._rules_text + denials).encode()}
            try:
                self._write_files()
            except OSError:
                self.send(signal.SIGKILL)  # it stays down until they can be written
                raise
            self.send(signal.SIGHUP)

    def send(self, number: signal.Signals) -> None:
        if self._process:
            self._process.send_signal(number)

    def restart_if_too_large(self) -> None:
        """Restart a broker that uses too much memory.

        It limits the QoS 0 messages that wait by number, and not by size.
        """
        with suppress(psutil.Error):
            if self._process and (used := psutil.Process(self._process.pid).memory_info().rss) > self.most_bytes:
                log.error("Mosquitto holds %d MiB, probably for a client that does not read, and is ended", used >> 20)
                self.send(signal.SIGKILL)

    def _write_files(self) -> None:
        """Write the broker's files before every start and reload.

        If it cannot read the rules, it lets every device do anything.
        """
        for path, content in self._files.items():
            if not path.exists() or path.read_bytes() != content:  # so that it can start on a full disk
                write_atomically(path, content, 0o600)

    def _keep_running(self) -> None:
        use_all_cores()
        command = [sys.executable, "-I", "-S", "-c", PROLOGUE, self._program, "-c", str(self._configuration)]
        while not self._stopping.is_set():
            try:
                self._run_once(command)
            except OSError as error:
                log.error("Cannot start Mosquitto: %s", error)
            self._stopping.wait(reconnect_delay(2, 1))

    def _run_once(self, command: list[str]) -> None:
        with self._lock:
            if self._stopping.is_set():
                return
            self._write_files()
            self._process = process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                errors="replace",
                start_new_session=True,
                env=os.environ | {"OPENSSL_CONF": str(self._openssl)},
            )
        rarely = Rarely()
        with process:
            for line in map(str.strip, process.stderr or ()):
                self.last_log_line = line
                # Warnings quote ids, which devices choose.
                if line.startswith("Error") and any(text in line.lower() for text in RULES_FAILED):
                    process.kill()  # it would go on without them
                if not any(text in line for text in EXPECTED_COMPLAINTS) and rarely(line):
                    log.warning("Mosquitto: %s", line)
        if not self._stopping.is_set():
            log.error("Mosquitto ended with status %d, and is started again", process.returncode)
