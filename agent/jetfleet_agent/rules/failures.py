"""Give the remedy for each kind of failure, and decide whether and when to try again."""

from dataclasses import dataclass
from typing import NamedTuple

from typing_extensions import assert_never

from jetfleet_protocol.failures import StepFailure
from jetfleet_protocol.status import Failure

MAX_ATTEMPTS = 5
LONGEST_DELAY_FACTOR = 128


class Handling(NamedTuple):
    attempts: int | None  # None is for ever
    remedy: str


def handling(kind: StepFailure) -> Handling:
    see_log = "`jetfleet device logs` has the build log."
    match kind:
        case "agent_too_old":
            return Handling(1, "Upgrade the agent. Until then the device keeps the version that it has.")
        case "unsupported_operator":
            return Handling(
                1, "Export the model without that operator, upgrade JetPack, or list a plugin for it in agent.toml."
            )
        case "unsupported_type":
            return Handling(1, "Export the model with float32 or int32 at that tensor, or upgrade JetPack.")
        case "parse_failed":
            return Handling(1, f"Export the model again for this TensorRT release. {see_log}")
        case "shapes":
            return Handling(
                1, "Push it with --shape ranges that the whole model accepts, or export it with fixed shapes."
            )
        case "no_dla":
            return Handling(1, "Roll out a version without --dla-core to these devices.")
        case "build_failed":
            return Handling(1, f"If no kernel fits, raise workspace_mb or push with --library-tactics. {see_log}")
        case "check_failed":
            return Handling(
                1,
                "Check any --expected outputs. Below FP32, push with a higher --precision or --fp32-retry. "
                "If that error will do, raise --tolerance.",
            )
        case "run_failed":
            return Handling(1, f"Check that the samples suit the model. {see_log}")
        case "bad_input":
            return Handling(1, "Push samples that this device's TensorRT can take.")
        case "out_of_memory":
            return Handling(
                MAX_ATTEMPTS,
                'Free memory, lower workspace_mb or set swap = "unload-first" in agent.toml, or use smaller shapes.',
            )
        case "timeout":
            return Handling(2, "Raise build_deadline_s in agent.toml, or use smaller shapes.")
        case "crash":
            return Handling(3, see_log)
        case "gpu_fault":
            return Handling(3, f"Reboot the device. {see_log}")
        case "interrupted":
            return Handling(MAX_ATTEMPTS, "A build draws full power: check the supply, or choose a lower power mode.")
        case "damaged":
            return Handling(MAX_ATTEMPTS, "Check the device's storage, then run `jetfleet rebuild`.")
        case "unloadable":
            return Handling(MAX_ATTEMPTS, f"Check the plugins in agent.toml, then run `jetfleet rebuild`. {see_log}")
        case "hook_failed":
            return Handling(1, "Mend the hook or the application, and roll it out again.")
        case "reverted":
            return Handling(1, "`jetfleet device logs` has the serving process's errors. A new rollout tries it again.")
        case "inaccurate":
            return Handling(
                1, "Push it with a higher --precision or more calibration samples, or raise --max-accuracy-drop."
            )
        case "disagrees":
            return Handling(
                1, "Check its labels and preprocessing. If it is meant to differ so much, lower --min-agreement."
            )
        case "shadow_crashed":
            return Handling(1, "Push it with samples like the live requests, so that the check shows why.")
        case "platform_changed":
            return Handling(None, "Nothing: the build starts again for the new platform.")
        case "broken_platform":
            return Handling(None, "Run `jetfleet-agent doctor` on the device.")
        case "storage":
            return Handling(None, "Free space in the state folder, and check that it is writable.")
        case "damaged_file":
            return Handling(None, "It is downloaded again. If this recurs, check the device's storage.")
        case "download":
            return Handling(None, "Check the server's log and its copy of the file.")
        case _:
            assert_never(kind)


BAD_PLAN = ("damaged", "unloadable")
MENDED_BY_FP32 = ("check_failed", "build_failed")
NOT_PARSED = ("parse_failed", "unsupported_operator", "unsupported_type")
GONE_AFTER_REBOOT = ("out_of_memory", "gpu_fault")


class Failed(Exception):
    def __init__(self, kind: StepFailure, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind


class Cancelled(Exception):
    """The step is no longer wanted. It does not count as an attempt."""


@dataclass(frozen=True)
class Backoff:
    failure: Failure
    retry_at: float  # on the monotonic clock
    lasting: bool


def failure(kind: StepFailure, cause: str, attempts: int) -> Failure:
    return Failure.of(kind, cause[:2000], handling(kind).remedy, attempts)


def counts_afresh(before: StepFailure | None, kind: StepFailure) -> bool:
    """Decide whether to restart the count. Faults that are retried for ever must not use up the attempts of others."""
    if before in GONE_AFTER_REBOOT:
        return kind not in GONE_AFTER_REBOOT
    return before is not None and handling(before).attempts is None and handling(kind).attempts is not None


def is_lasting(kind: StepFailure, attempts: int, discards: int) -> bool:
    """Decide whether to give up.

    A bad plan is rebuilt once, and a second bad plan means that rebuilding does not help.
    """
    limit = handling(kind).attempts
    return discards > 1 or (limit is not None and attempts >= limit)


def retry_delay(kind: StepFailure, attempts: int, first_delay_s: float) -> float:
    if attempts == 1 and kind in (*BAD_PLAN, "damaged_file", "interrupted"):
        return 0
    return first_delay_s * min(LONGEST_DELAY_FACTOR, 1 << min(attempts - 1, 16))
