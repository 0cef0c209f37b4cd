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
    str, option(PACE, metavar="1,10%,100%", help="Running totals; 100% is all at once. Default: a canary first.")
]
WavesBy = Annotated[
    str | None, option(PACE, metavar="LABEL", help="After the canaries, a wave for each of its values.")
]
WaveOrder = Annotated[
    str, option(PACE, metavar="osaka,berlin", help="The values that go first. Default: alphabetical.")
]
Approve = Annotated[bool, option(PACE, "--approve", help="Ask for `rollout approve` between waves.")]
Stage = Annotated[bool, option(PACE, "--stage", help="Download and prepare; switch on `rollout activate`.")]
Window = Annotated[
    str | None,
    option(PACE, metavar="'sat 02:00-04:00 Asia/Tokyo'", help="Only then. The zone defaults to each device's own."),
]
MaxDownloads = Annotated[int | None, option(PACE, help="At the same time. Default: 50, or a tenth.")]
Deadline = Annotated[float | None, duration("For a device to get there.", "6h", PACE)]
Soak = Annotated[float | None, duration("How long a device is watched afterwards.", "10m with --waves", GATES)]
MaxFailures = Annotated[str | None, option(GATES, metavar="N|N%", help="More end the rollout. Default: 0.")]
MaxSlowdown = Annotated[float | None, option(GATES, metavar="FACTOR", help="Against the latency before. Default: 2.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")]


def policy_of(waves: str, wave_order: str, **given: object) -> Policy:
    values = {key: value for key, value in given.items() if value is not None}
    values["wave_order"] = [name.strip() for name in wave_order.split(",") if name.strip()]
    policy = validated(Policy, values | {"waves": waves.replace(";", ",").split(",")}, "Options")
    if policy.approve and not policy.in_waves:
        raise JetfleetError(
            "--approve asks between waves, and --waves does not give several.", "Add --waves, or use --stage."
        )
    return policy
