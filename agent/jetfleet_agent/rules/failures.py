"""Classes of failure, what mends each, and which are worth another attempt."""

from dataclasses import dataclass
from typing import NamedTuple

from jetfleet_protocol.status import Failure

MAX_ATTEMPTS = 5
LONGEST_DELAY_FACTOR = 128


class Kind(NamedTuple):
    attempts: int | None  # None is for ever
    remedy: str


_SEE_LOG = "`jetfleet device logs` has the build log."
KINDS = {
    "unsupported_operator": Kind(
        1, "Export the model without that operator, upgrade JetPack, or list a plugin for it in agent.toml."
    ),
    "unsupported_type": Kind(1, "Export the model with float32 or int32 at that tensor, or upgrade JetPack."),
    "parse_failed": Kind(1, f"Export the model again for this TensorRT release. {_SEE_LOG}"),
    "shapes": Kind(1, "Push it with --shape ranges that the whole model accepts, or export it with fixed shapes."),
    "no_dla": Kind(1, "Roll out a version without --dla-core to these devices."),
    "build_failed": Kind(1, f"If no kernel fits, raise workspace_mb or push with --library-tactics. {_SEE_LOG}"),
    "check_failed": Kind(
        1,
        "Check any --expected outputs. Below FP32, push with a higher --precision or --fp32-retry. "
        "If that error will do, raise --tolerance.",
    ),
    "run_failed": Kind(1, f"Check that the samples suit the model. {_SEE_LOG}"),
    "bad_input": Kind(1, "Push samples that this device's TensorRT can take."),
    "out_of_memory": Kind(
        MAX_ATTEMPTS,
        'Free memory, lower workspace_mb or set swap = "unload-first" in agent.toml, or use smaller shapes.',
    ),
    "timeout": Kind(2, "Raise build_deadline_s in agent.toml, or use smaller shapes."),
    "crash": Kind(3, _SEE_LOG),
    "gpu_fault": Kind(3, f"Reboot the device. {_SEE_LOG}"),
    "interrupted": Kind(MAX_ATTEMPTS, "A build draws full power: check the supply, or choose a lower power mode."),
    "damaged": Kind(MAX_ATTEMPTS, "Check the device's storage, then run `jetfleet rebuild`."),
    "unloadable": Kind(MAX_ATTEMPTS, f"Check the plugins in agent.toml, then run `jetfleet rebuild`. {_SEE_LOG}"),
    "hook_failed": Kind(1, "Mend the hook or the application, and roll it out again."),
    "reverted": Kind(1, "`jetfleet device logs` has the serving process's errors. A new rollout tries it again."),
    "platform_changed": Kind(None, "Nothing: the build starts again for the new platform."),
    "broken_platform": Kind(None, "Run `jetfleet-agent doctor` on the device."),
    "storage": Kind(None, "Free space in the state folder, and check that it is writable."),
    "damaged_file": Kind(None, "It is downloaded again. If this recurs, check the device's storage."),
    "download": Kind(None, "Check the server's log and its copy of the file."),
}
BAD_PLAN = ("damaged", "unloadable")
MENDED_BY_FP32 = ("check_failed", "build_failed")
GONE_AFTER_REBOOT = ("out_of_memory", "gpu_fault")


class Failed(Exception):
    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind if kind in KINDS else "crash"


class Cancelled(Exception):
    """The step is no longer wanted. It does not count as an attempt."""


@dataclass(frozen=True)
class Setback:
    failure: Failure
    retry_at: float  # on the monotonic clock
    lasting: bool


def failure(kind: str, cause: str, attempts: int) -> Failure:
    return Failure(kind=kind, cause=cause[:2000], remedy=KINDS.get(kind, KINDS["crash"]).remedy, attempts=attempts)


def counts_afresh(before: str | None, kind: str) -> bool:
    """Faults that can be retried for ever must not use up the attempts of those that cannot."""
    if before in GONE_AFTER_REBOOT:
        return kind not in GONE_AFTER_REBOOT
    return before in KINDS and KINDS[before].attempts is None and KINDS[kind].attempts is not None


def is_lasting(kind: str, attempts: int, discards: int) -> bool:
    """A bad plan earns one rebuild. A second means that rebuilding does not help."""
    limit = KINDS[kind].attempts
    return discards > 1 or (limit is not None and attempts >= limit)


def retry_delay(kind: str, attempts: int, first_delay_s: float) -> float:
    if attempts == 1 and kind in (*BAD_PLAN, "damaged_file", "interrupted"):
        return 0
    return first_delay_s * min(LONGEST_DELAY_FACTOR, 1 << min(attempts - 1, 16))
