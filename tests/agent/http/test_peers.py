"""Who may use the local HTTP API."""

import os
import pwd
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from jetfleet_agent.config import keep_private
from jetfleet_agent.http.peers import refusal_for
from jetfleet_agent.http.server import serve_http
from jetfleet_agent.state.layout import Layout

NOBODY = pwd.getpwnam("nobody")
ASK = r'exec 3<>/dev/tcp/$0/$1; printf "GET /v2/health/live HTTP/1.1\r\nConnection: close\r\n\r\n" >&3; cat <&3'


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize(
    ("in_group", "mode", "listed", "admitted"),
    [
        (False, 0o750, (), False),
        (True, 0o750, (), True),
        (True, 0o700, (), False),
        (False, 0o750, ("nobody",), True),
        (False, 0o750, (NOBODY.pw_uid,), True),
    ],
)
def test_it_admits_the_users_of_the_socket_and_those_that_are_listed(in_group, mode, listed, admitted):
    with tempfile.TemporaryDirectory(dir="/tmp") as state:
        (layout := Layout(Path(state))).create()
        layout.root.chmod(mode)
        for folder in (layout.root, layout.run) * in_group:
            os.chown(folder, 0, NOBODY.pw_gid)
        with serve_http(0, listed, layout.root, str) as url:
            command = ["bash", "-c", ASK, "127.0.0.1", url.rpartition(":")[2]]
            answer = subprocess.run(command, user=NOBODY.pw_uid, cwd="/", capture_output=True, text=True).stdout
    assert (" 200 " in answer, " 403 " in answer and "usermod -aG" in answer) == (admitted, not admitted)


def test_a_closed_connection_is_not_taken_for_roots(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        accepted, peer = listener.accept()
        with accepted:
            with client:
                assert refusal_for(peer, listener.getsockname(), tmp_path, ()) is None
            assert "cannot be told" in refusal_for(peer, listener.getsockname(), tmp_path, ())


def test_the_agents_own_settings_file_is_made_private(tmp_path):
    (path := tmp_path / "agent.toml").touch(0o644)
    keep_private(path)
    assert path.stat().st_mode & 0o777 == 0o600
