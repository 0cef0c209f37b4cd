"""`jetfleet job`, and `jetfleet model report`."""

from collections import defaultdict
from typing import Annotated

import typer

from jetfleet_protocol.jobs import Job, Reporting
from jetfleet_protocol.names import checked_name
from jetfleet_protocol.textfiles import validated
from jetfleet_protocol.wording import counted, some
from jetfleet_server.cli.client import Api
from jetfleet_server.cli.options import AllowEmpty, AsJson, Select, duration, group, refuse_unused, share
from jetfleet_server.cli.output import note, print_json, print_table, say
from jetfleet_server.results.rules.settings import schedule_of, share_sent
from jetfleet_server.schemas.results import JobRequest, JobView, ReportingRequest

app = group("Have devices run a model on a camera, stream or folder, with no application.")

Sample = Annotated[
    float | None,
    typer.Option(parser=share, metavar="N%", help="Send only this percentage of the results. Default: all."),
]
MinScore = Annotated[
    float | None, typer.Option(min=0, max=1, help="Send only predictions with at least this confidence score.")
]


@app.command()
def add(
    name: Annotated[
        str, typer.Argument(help="The job's name. It replaces any job of the same name on the selected devices.")
    ],
    model: Annotated[
        str, typer.Option(metavar="NAME", help="The model to run. Each device uses the version that it is serving.")
    ],
    source: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="The name of a camera, stream or folder among the sources in each device's agent.toml."
        ),
    ],
    every: Annotated[float | None, duration("How often the job runs, such as 0.2s or 5m.", "none")] = None,
    cron: Annotated[
        str | None,
        typer.Option(metavar="'*/5 8-18 * * *'", help="Run on this cron schedule, in the device's time zone."),
    ] = None,
    select: Select = None,
    allow_empty: AllowEmpty = False,
    sample: Sample = None,
    min_score: MinScore = None,
    as_json: AsJson = False,
) -> None:
    """Add a job that reads frames from a source on a schedule, runs a model on them, and reports the results."""
    checked_name(source, "source: paths and URLs stay in the device's agent.toml, and a job gives their name there")
    values = {"name": checked_name(name, "job name"), "source": source, "every_s": every, "cron": cron}
    job = validated(Job, values | _reporting(model, sample, min_score), "Options")
    request = validated(JobRequest, {"job": job, "select": select or (), "allow_empty": allow_empty}, "Options")
    with Api() as api:
        view = api.post(JobView, "jobs", body=request)
    if as_json:
        print_json(view)
        return
    say(f"Job {name} is assigned to {counted(len(view.devices), 'device')}, and to any that match later.")
    note(f"Next: jetfleet job list; jetfleet results --job {name} --follow")


@app.command("list")
def list_jobs(as_json: AsJson = False) -> None:
    """List the jobs with their state on each device, and the models for which `model report` is on."""
    with Api() as api:
        views = api.get(list[JobView], "duties")
    if as_json:
        print_json(views)
        return
    rows = []
    for view in views:
        job, states = view.job, defaultdict(list)
        for device, status in view.devices.items():
            states[str(status or "not started")].append(device)
        schedule = job and schedule_of(job)
        devices = (
            "\n".join(f"{some(names, 3)}: {state}" for state, names in states.items()) if job else len(view.devices)
        )
        source = job.source if job else "applications"
        rows.append(
            (
                job and job.name,
                view.reporting.model,
                source,
                schedule,
                share_sent(view.reporting),
                "\n".join([view.select or "all", *(f"but not {selector}" for selector in view.off)]),
                devices,
            )
        )
    print_table(
        ["job", "model", "source", "when", "sends", "selection", "devices"],
        rows,
        "No jobs. `jetfleet job add` makes one.",
    )


@app.command()
def remove(name: Annotated[str, typer.Argument(help="The job's name.")], select: Select = None) -> None:
    """Stop a job everywhere, or on the selected devices. Its results are kept."""
    with Api() as api:
        api.send("DELETE", "jobs", checked_name(name, "job name"), query={"select": select})
    say(f"Removed job {name}{' from the selected devices' * bool(select)}.")


def report(
    name: Annotated[str, typer.Argument(help="The model's name.")],
    select: Select = None,
    allow_empty: AllowEmpty = False,
    sample: Sample = None,
    min_score: MinScore = None,
    off: Annotated[bool, typer.Option("--off", help="Go back to sending only summaries.")] = False,
) -> None:
    """Have devices send the predictions of their applications' requests, as well as summaries.

    If a device matches several of these settings, the newest one applies.
    """
    reporting = validated(Reporting, _reporting(name, sample, min_score), "Options")
    with Api() as api:
        if off:
            refuse_unused("with --off", sample=sample, min_score=min_score, allow_empty=allow_empty)
            api.send("DELETE", "reporting", name, query={"select": select})
            say(f"{'The selected devices' if select else 'Devices'} send only summaries of {name}.")
            return
        view = api.post(
            JobView,
            "reporting",
            body=ReportingRequest(reporting=reporting, select=tuple(select or ()), allow_empty=allow_empty),
        )
    say(f"Single results of {name} come from {counted(len(view.devices), 'device')}: {share_sent(reporting)}.")


def _reporting(model: str, sample: float | None, min_score: float | None) -> dict[str, object]:
    name = checked_name(model, "model name (leave the version out)")
    return {"model": name, "sample": 1 if sample is None else sample, "min_score": min_score}
