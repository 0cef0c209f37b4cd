"""Admit the same users over loopback as the inference socket's permissions do."""

import grp
import os
import pwd
import socket
import stat
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from jetfleet_client.locations import inference_socket

SOCKET_TABLES = {"/proc/net/tcp": socket.AF_INET, "/proc/net/tcp6": socket.AF_INET6}
MAPPED_PREFIX = bytes(10) + b"\xff\xff"
Address = tuple[str, int]


def refusal_for(peer: Address, own: Address, state_dir: Path, also: Collection[str | int]) -> str | None:
    """Say why the program at the other end may not ask, with the remedy."""
    if (uid := _uid_of(peer, own)) is None:
        return "The user of this connection cannot be told. Connect from this device, and keep the connection open."
    name, groups = str(uid), []
    with suppress(KeyError):
        user = pwd.getpwuid(uid)
        name, groups = user.pw_name, os.getgrouplist(user.pw_name, user.pw_gid)
    if uid in (0, os.geteuid()) or {uid, name} & set(also) or _may_use_socket(uid, groups, state_dir):
        return None
    group = str(gid := state_dir.stat().st_gid)
    with suppress(KeyError):
        group = grp.getgrgid(gid).gr_name
    return (
        f"The user {name} may not use this device's models. Run `sudo usermod -aG {group} {name}`, "
        f'or put http_users = ["{name}"] in agent.toml and restart the agent.'
    )


def _uid_of(peer: Address, own: Address) -> int | None:
    for table, family in SOCKET_TABLES.items():
        ends = f" {_hex(peer, family)} {_hex(own, family)} "
        with suppress(FileNotFoundError), open(table) as lines:
            for fields in (line.split() for line in lines if ends in line):
                if fields[9] != "0":  # a socket that its program has closed has no inode, and is listed as root's
                    return int(fields[7])
    return None


def _hex(address: Address, family: int) -> str:
    packed = MAPPED_PREFIX * (family == socket.AF_INET6) + socket.inet_aton(address[0])
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{address[1]:04X}"


def _may_use_socket(uid: int, groups: Collection[int], state_dir: Path) -> bool:
    """The socket itself is open to its folder's group, and the folders above it decide who gets there."""
    run = Path(inference_socket(str(state_dir))).parent.resolve()
    for folder in (run, *run.parents):
        found = folder.stat()
        bit = stat.S_IXUSR if found.st_uid == uid else stat.S_IXGRP if found.st_gid in groups else stat.S_IXOTH
        if not found.st_mode & bit:
            return False
    return run.stat().st_gid in groups
