"""The flags that every kind of rollout takes."""

from typing import Annotated, Any

import typer

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.textfiles import validated
from jetfleet_server.cli.options import duration
from jetfleet_server.schemas.rollout_policy import Policy

PACE, GATES, OVERRIDES = "Pace", "Gates", "Overrides"


def option(panel: str, *names: str, help: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False, **more)


Waves = Annotated[
    str,
    option(
        PACE,
        metavar="1,10%,100%",
        help="The total number or percentage of devices reached after each wave. 100% alone updates all at once. "
        "Default: a canary wave and then the rest, but a model goes to five devices or fewer all at once.",
    ),
]
WavesBy = Annotated[
    str | None,
    option(
        PACE,
        metavar="LABEL",
        help="After the canary wave, run one wave for each value of this device label, such as site.",
    ),
]
WaveOrder = Annotated[
    str,
    option(PACE, metavar="osaka,berlin", help="The --waves-by values that go first. The others follow alphabetically."),
]
Approve = Annotated[
    bool, option(PACE, "--approve", help="Wait for `rollout approve` before each wave after the first.")
]
Stage = Annotated[
    bool, option(PACE, "--stage", help="Download and prepare now, but switch only after `rollout activate`.")
]
Window = Annotated[
    str | None,
    option(
        PACE,
        metavar="'sat 02:00-04:00 Asia/Tokyo'",
        help="Make the change only in this maintenance window. Without a time zone, each device uses its own.",
    ),
]
MaxDownloads = Annotated[
    int | None,
    option(PACE, help="How many devices may download at once. Default: 50, or a tenth of the devices if that is more."),
]
Deadline = Annotated[float | None, duration("How long to wait for a slow device to finish.", "6h", PACE)]
Soak = Annotated[
    float | None,
    duration(
        "How long each device must run without breaching a gate before it counts as a success.",
        "10m if you ask for several waves",
        GATES,
    ),
]
MaxFailures = Annotated[
    str | None,
    option(
        GATES,
        metavar="N|N%",
        help="Stop the rollout if more than this number or percentage of devices fail. Default: 0.",
    ),
]
MaxSlowdown = Annotated[
    float | None,
    option(
        GATES,
        metavar="FACTOR",
        help="The highest latency allowed, as a multiple of the device's latency before the change. Default: 2.",
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")]


def policy_of(waves: str, wave_order: str, **given: object) -> Policy:
    values = {key: value for key, value in given.items() if value is not None}
    values["wave_order"] = [name.strip() for name in wave_order.split(",") if name.strip()]
    policy = validated(Policy, values | {"waves": waves.replace(";", ",").split(",")}, "Options")
    if policy.approve and not policy.in_waves:
        raise JetfleetError(
            "--approve asks between waves, so it needs more than one wave.",
            "Add --waves, as in --waves 1,100%, or use --stage.",
        )
    return policy
