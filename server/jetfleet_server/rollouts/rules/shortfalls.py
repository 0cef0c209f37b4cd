"""Decide whether a device is seen in the state that its rollout names, and say why not."""

from typing import NamedTuple

from typing_extensions import assert_never

from jetfleet_protocol.messages import BUILD, DOWNLOAD, SHADOW
from jetfleet_protocol.status import SERVING, ModelStatus
from jetfleet_server.schemas.rollout_state import BACK, PENDING, SUCCEEDED, Member, RunState


class Situation(NamedTuple):
    """What the server last saw of one device and one model."""

    online: bool
    up_to_date: bool  # its report was made under its latest document
    status: ModelStatus | None
    pinned: bool
    owner: int | None  # the rollout whose assignment it has


def shortfall(rollout: int, digest: str, state: RunState, member: Member, device: Situation) -> str:
    """Return why the device is not as the rollout's state says, or nothing if it is."""
    status = device.status
    has_it = bool(status and status.engine and status.digest == digest)
    match state:
        case "rolling_back" | "rolled_back" | "cancelled" if member.phase == BACK:
            return _delay(device)
        case "rolling_back" | "rolled_back" if has_it:
            if device.pinned:
                return "pinned, and still serves it"
            return f"still serves it, by rollout {device.owner}" if device.up_to_date else _delay(device)
        case "paused" if member.state == PENDING and member.phase not in (None, DOWNLOAD, SHADOW):
            told = member.phase == BUILD and device.up_to_date
            return "" if told else f"may still switch: {_delay(device)}"
        case "succeeded" if member.state == SUCCEEDED and device.owner == rollout and device.online:
            return "" if has_it and status and status.state == SERVING else "does not serve it now"
        case "succeeded" if member.state == SUCCEEDED and device.owner != rollout and not (has_it or device.pinned):
            return f"has since followed rollout {device.owner}" if device.owner else "has since been undeployed"
        case "running" | "paused" | "awaiting_approval" | "staged" | "succeeded" | "failed" | "superseded":
            return ""
        case "cancelled" | "rolling_back" | "rolled_back":
            return ""
        case _:
            assert_never(state)


def left_out(rollout: int, device: Situation) -> str:
    """Return why a rollout leaves a device alone."""
    if device.pinned:
        return "pinned"
    return f"taken by rollout {device.owner}" if device.owner and device.owner > rollout else ""


def still_there(device: Situation) -> str:
    """Return why a device that a model was taken off is not yet seen without it."""
    if device.owner and device.status:
        return "pinned" if device.pinned else f"given it again by rollout {device.owner}"
    return _delay(device) if device.status or (device.online and not device.up_to_date) else ""


def _delay(device: Situation) -> str:
    if not device.online:
        return "offline"
    update = device.status.update if device.status and device.up_to_date else None
    if update and update.failure:
        return update.failure.cause
    return (update.detail or update.state) if update else "has not confirmed it yet"
