"""Decide when to act on a changed platform, and describe what changed."""

from jetfleet_agent.rules.steps import Serving
from jetfleet_protocol.status import Platform

# L4T releases and the JetPack that each came with. TensorRT's version is never derived from this.
JETPACKS = {
    "32.6.1": "4.6",
    **{f"32.7.{patch}": f"4.6.{patch}" for patch in range(1, 7)},
    "34.1.0": "5.0 DP",
    "34.1.1": "5.0.1 DP",
    "35.1.0": "5.0.2",
    "35.2.1": "5.1",
    "35.3.1": "5.1.1",
    "35.4.1": "5.1.2",
    "35.5.0": "5.1.3",
    "35.6.0": "5.1.4",
    "35.6.1": "5.1.5",
    "35.6.2": "5.1.5",
    "35.6.4": "5.1.6",
    "35.6.5": "5.1.7",
    "36.2.0": "6.0 DP",
    "36.3.0": "6.0",
    "36.4.0": "6.1",
    "36.4.3": "6.2",
    "36.4.4": "6.2.1",
    "36.4.7": "6.2.1",
    "36.5.0": "6.2.2",
    "36.5.2": "6.2.3",
    **{f"38.2.{patch}": "7.0" for patch in range(3)},
    "38.4.0": "7.1",
    "39.2.0": "7.2",
    "39.2.1": "7.2.1",
    "39.2.2": "7.2.2",
}


def needs_reboot(adopted: Platform, probed: Platform, serving: Serving | None, apt_asks_for_reboot: bool) -> bool:
    """Decide whether to wait for a reboot.

    New libraries on an old kernel build badly, while the old process serves well.
    """
    old_process_serves = (
        serving is not None and serving.fingerprint == adopted.fingerprint and any(map(serving.holds, serving.models))
    )
    changed = probed.fingerprint != adopted.fingerprint
    return changed and old_process_serves and (apt_asks_for_reboot or probed.l4t != adopted.l4t or not probed.usable)


def differences(old: Platform, new: Platform) -> str:
    before, after = (platform.model_dump(exclude={"fingerprint"}) for platform in (old, new))
    changes = [f"{name} {before[name]} -> {value}" for name, value in after.items() if value != before[name]]
    return ", ".join(changes) or "the loaded TensorRT library"
