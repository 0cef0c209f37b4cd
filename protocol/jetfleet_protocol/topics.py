"""Topic names. The broker confines each device to its own, so a topic proves who spoke."""

ROOT = "jetfleet"
SERVER_IDENTITY = "@server"  # no device id can contain "@"


def up(device: str, kind: str = "+") -> str:
    return f"{ROOT}/up/{device}/{kind}"


def down(device: str, kind: str = "+") -> str:
    return f"{ROOT}/down/{device}/{kind}"


def everyone(kind: str = "+") -> str:
    return f"{ROOT}/all/{kind}"


def kind_of(topic: str) -> str:
    return topic.rpartition("/")[2]


def device_of(topic: str) -> str:
    return topic.split("/")[2]


def reader(name: str) -> str:
    """The identity of another program that may read records. No device's id holds a colon."""
    return f"reader:{name[:56]}"
