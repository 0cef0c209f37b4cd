"""Every kind of failure that this release reports. On the wire a kind is plain text, so a newer one can be shown."""

from typing import Literal, cast, get_args

# Of a step on the device.
StepFailure = Literal[
    "agent_too_old",
    "download",
    "damaged_file",
    "storage",
    "platform_changed",
    "broken_platform",
    "interrupted",
    "unsupported_operator",
    "unsupported_type",
    "parse_failed",
    "shapes",
    "no_dla",
    "build_failed",
    "out_of_memory",
    "timeout",
    "crash",
    "gpu_fault",
    "check_failed",
    "run_failed",
    "bad_input",
    "damaged",
    "unloadable",
    "hook_failed",
    "reverted",
    "inaccurate",
    "disagrees",
    "shadow_crashed",
]
# Of a version that serves.
GateFailure = Literal["crashed", "errors", "slow"]
FailureKind = Literal[StepFailure, GateFailure]


def known_kind(text: str) -> FailureKind | None:
    return cast(FailureKind, text) if text in get_args(FailureKind) else None


def step_failure(text: str) -> StepFailure:
    """Read a kind that the runtime named or the database stored. One that is unknown counts as a crash."""
    return cast(StepFailure, text) if text in get_args(StepFailure) else "crash"
