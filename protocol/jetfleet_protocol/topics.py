"""Topic names. The broker confines each device to its own, so a topic proves who spoke."""

import zlib

ROOT = "jetfleet"
SERVER_IDENTITY = "@server"  # no device id can contain "@"
SHARDS = 64  # a server's replicas divide them, which takes no shared subscriptions and keeps a device's order


def identity(device: str) -> str:
    """Return a client's name in its certificate, client id and topics.

    It has no dots, which RabbitMQ takes for slashes.
    """
    return device.replace(".", "~")


def device_called(name: str) -> str:
    return name.replace("~", ".")


def shard_of(device: str) -> int:
    return zlib.crc32(device.encode()) % SHARDS


def up(device: str, kind: str = "+", shard: int | None = None) -> str:
    if shard is None and device != "+":
        shard = shard_of(device)
    return f"{ROOT}/up/{'+' if shard is None else shard}/{identity(device)}/{kind}"


def up_from(device: str) -> str:
    """Return the filter of all topics that a client may write."""
    return f"{ROOT}/up/+/{identity(device)}/+"


def down(device: str, kind: str = "+") -> str:
    return f"{ROOT}/down/{identity(device)}/{kind}"


def everyone(kind: str = "+") -> str:
    return f"{ROOT}/all/{kind}"


def kind_of(topic: str) -> str:
    return topic.rpartition("/")[2]


def device_of(topic: str) -> str:
    return device_called(topic.split("/")[-2])


def reader(name: str) -> str:
    """The identity of another program that may read records. No device's id holds a colon."""
    return f"reader:{identity(name[:56])}"


def is_reader(name: str) -> bool:
    return name.startswith(reader(""))
