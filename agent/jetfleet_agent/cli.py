"""`jetfleet-agent`. Commands import what they need when they run, so that --help and serving start at once."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from jetfleet_agent.state.layout import Layout
from jetfleet_client.locations import SYSTEM_STATE_DIR, default_state_dir
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.program import (
    HELP_FLAGS,
    claim_systemd_socket,
    installed_version,
    printable,
    run_command_line,
    start_logging,
    stop_on_signals,
)
from jetfleet_protocol.storage import exclusive

if TYPE_CHECKING:
    from jetfleet_protocol.status import Finding

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, context_settings=HELP_FLAGS)


def _enterable(folder: Path) -> Path:
    if os.path.isdir(folder) and not os.access(folder, os.R_OK | os.X_OK):
        raise JetfleetError(
            f"This user may not read {folder}.", "Run as its owner: sudo -u jetfleet jetfleet-agent ..."
        )
    return folder


StateDir = Annotated[
    Path,
    typer.Option(
        default_factory=default_state_dir,
        callback=_enterable,
        readable=False,
        metavar="DIR",
        show_default="$JETFLEET_STATE_DIR, /var/lib/jetfleet-agent or ~/.local/state/jetfleet-agent",
        help="Where the device keeps its identity, settings and engines.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def main() -> None:
    run_command_line(lambda: app(prog_name="jetfleet-agent"))


@app.callback(invoke_without_command=True)
def overview(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Build, check and serve the models that a jetfleet server assigns to this device."""
    if version:
        print(installed_version())
        raise typer.Exit


@app.command()
def enroll(
    token: Annotated[
        str, typer.Argument(help="The token from `jetfleet token create`. Give - to read it from standard input.")
    ],
    state_dir: StateDir,
    device: Annotated[
        str | None,
        typer.Option(
            "--id", help="The device's id. Default: jetson- and the module's serial number, or else the host name."
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Enrol again, and replace this device's current identity.")
    ] = False,
) -> None:
    """Enrol this device in a fleet."""
    from jetfleet_agent.config import load_config
    from jetfleet_agent.remote.enrol import enrol
    from jetfleet_agent.state.credentials import Credentials
    from jetfleet_protocol.enrolment import EnrolmentToken

    parsed = EnrolmentToken.from_text(sys.stdin.read(4096) if token == "-" else token)
    layout = Layout(state_dir)
    layout.create()
    if Credentials(layout).enrolled and not force:
        raise JetfleetError(
            f"{layout.root} is already enrolled as {Credentials(layout).identity().device}.",
            "Start it with `jetfleet-agent run`, or add --force to enrol again.",
        )
    with exclusive(layout.agent_lock, "agent"):
        identity = enrol(layout, load_config(layout.config).host_root, parsed, device)
    print(f"Enrolled as {identity.device}. Without systemd, `jetfleet-agent run` starts the agent.")


@app.command()
def run(
    state_dir: StateDir,
    external_serving: Annotated[
        bool,
        typer.Option(
            "--external-serving",
            help="Do not start the serving process, because systemd or `jetfleet-agent serve` runs it.",
        ),
    ] = False,
) -> None:
    """Run the agent and the process that serves the models, until SIGINT or SIGTERM."""
    from jetfleet_agent.config import keep_private, load_config
    from jetfleet_agent.host.memory import spare_memory
    from jetfleet_agent.runtime.discovery import remembered_runtime
    from jetfleet_agent.runtime.launcher import Launcher
    from jetfleet_agent.runtime.serving import ServingProcess
    from jetfleet_agent.state.credentials import Credentials

    spare_memory()
    os.environ.pop("PYTHONOPTIMIZE", None)  # the unit sets it for the agent, and a hook must keep its asserts
    claim_systemd_socket()
    layout = Layout(state_dir)
    Credentials(layout).identity()
    layout.create(may_be_read_only=True)
    keep_private(layout.config)
    config = load_config(layout.config)
    start_logging()
    stop = stop_on_signals()
    with exclusive(layout.agent_lock, "agent"):
        launcher = Launcher(layout.run, config)
        serving = ServingProcess(layout, launcher, not external_serving, config.request_deadline_s)
        # First of all, so that the application has its models back while the agent is still loading.
        if (runtime := remembered_runtime(layout.platform, config)) and serving.observe() is None:
            serving.start(runtime)
        from jetfleet_agent.daemon import run_agent

        try:
            run_agent(layout, config, launcher, serving, stop)
        finally:
            if stop.is_set():  # after a crash, applications keep their models
                serving.stop()


@app.command()
def serve(state_dir: StateDir) -> None:
    """Run only the process that serves the models to applications, as its systemd unit does."""
    from jetfleet_agent.config import load_config
    from jetfleet_agent.runtime.discovery import discover, remembered, remembered_runtime
    from jetfleet_agent.runtime.launcher import Launcher, child_environment

    layout = Layout(state_dir)
    layout.create(may_be_read_only=True)
    config = load_config(layout.config)
    launcher = Launcher(layout.run, config)
    runtime = remembered_runtime(layout.platform, config)
    runtime = runtime or discover(launcher, config, remembered(layout.platform)).runtime
    if "JOURNAL_STREAM" in os.environ:  # `jetfleet device logs` cannot read the journal
        with suppress(OSError), layout.serving_log.open("ab") as output:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
    # This process becomes the runtime, and so keeps systemd's notification socket.
    os.execve(runtime.python, launcher.command(runtime, "serve", str(layout.root)), os.environ | child_environment())


@app.command()
def status(state_dir: StateDir, as_json: AsJson = False) -> None:
    """Show this device's connection, platform and models."""
    from jetfleet_agent.state.credentials import Credentials
    from jetfleet_agent.state.snapshot import Snapshot, read_snapshot

    layout = Layout(state_dir)
    snapshot = read_snapshot(layout) or Snapshot(id=Credentials(layout).identity().device, running=False)
    report = snapshot.report
    if as_json:
        details = report.model_dump(mode="json") if report else {"platform": None, "models": {}}
        print(json.dumps(snapshot.model_dump(exclude={"report"}) | details, indent=2))
        return
    link = "connected" if snapshot.connected else f"offline ({snapshot.broker_error or 'connecting'})"
    print(f"{snapshot.id}: {link if snapshot.running else 'the agent is not running'}")
    if report:
        print(report.platform if snapshot.running else f"When it last ran: {report.platform}")
        for name, model in report.models.items():
            print(printable(f"{name}:{model}"))
            if model.update and model.update.failure:
                print(printable(f"  {model.update.failure.cause}\n  {model.update.failure.remedy}"))
        _print_findings(report.findings)


@app.command()
def doctor(state_dir: StateDir, as_json: AsJson = False) -> None:
    """Find problems on this device, and say how to fix them. The exit status is 1 if any stops it from working."""
    from jetfleet_agent.config import load_config
    from jetfleet_agent.host.doctor import broker_error, failing_units, gather_facts, takes_writes
    from jetfleet_agent.host.system import module_serial
    from jetfleet_agent.rules.diagnosis import diagnose
    from jetfleet_agent.runtime.discovery import discover, remembered
    from jetfleet_agent.runtime.launcher import Launcher
    from jetfleet_agent.state.credentials import Credentials
    from jetfleet_agent.state.snapshot import read_snapshot

    layout = Layout(state_dir)
    config, credentials = load_config(layout.config), Credentials(layout)
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # the disk may be what is wrong
    with tempfile.TemporaryDirectory(dir=in_memory) as scratch:
        found = discover(Launcher(Path(scratch), config), config, remembered(layout.platform))
    facts = gather_facts(config.host_root, layout.root, found)
    enrolled = os.access(layout.identity, os.R_OK) and credentials.enrolled
    facts = replace(facts, writable=facts.writable and takes_writes(layout.root))
    if enrolled and layout.root == Path(SYSTEM_STATE_DIR):
        facts = replace(facts, failing_units=failing_units())
    if enrolled:
        clone = credentials.clone_of(module_serial(config.host_root))
        facts = replace(facts, broker_error=broker_error(credentials, config), clone_of=clone)
    findings = list(diagnose(facts))
    snapshot = read_snapshot(layout) if enrolled else None
    if snapshot and snapshot.running and snapshot.report:
        # Only the running agent knows the server's time, and what the serving process has loaded.
        known = {finding.code for finding in findings}
        findings += [
            f
            for f in snapshot.report.findings
            if f.code in {"wrong_clock", "needs_reboot", "cloned", "volatile", "database_newer"} - known
        ]
    if as_json:
        body = {"platform": found.platform.model_dump(), "findings": [finding.model_dump() for finding in findings]}
        print(json.dumps(body | {"enrolled": enrolled, "python": found.runtime.python}, indent=2))
    else:
        print(f"{found.platform}, under {found.runtime.python}")
        _print_findings(findings)
        if not findings:
            but = "the agent is not running" if enrolled else "this device is not enrolled yet"
            print("Nothing is wrong." if snapshot and snapshot.running else f"Nothing is wrong, but {but}.")
    raise typer.Exit(int(any(finding.severity == "error" for finding in findings)))


@app.command()
def selftest(state_dir: StateDir, as_json: AsJson = False) -> None:
    """Build, check and time five small models, and print a report. It needs no server, and changes nothing."""
    from jetfleet_agent.config import load_config
    from jetfleet_agent.host.doctor import gather_facts
    from jetfleet_agent.rules.diagnosis import diagnose
    from jetfleet_agent.runtime.discovery import discover, remembered
    from jetfleet_agent.runtime.launcher import Launcher
    from jetfleet_agent.selftest import report
    from jetfleet_agent.selftest.cases import all_cases
    from jetfleet_agent.selftest.runner import runner_in
    from jetfleet_agent.sensors.sampler import Sampler

    layout, outcomes = Layout(state_dir), []
    config = load_config(layout.config)
    with tempfile.TemporaryDirectory() as name:
        found = discover(Launcher(scratch := Path(name), config), config, remembered(layout.platform))
        findings = diagnose(gather_facts(config.host_root, scratch, found))
        if not as_json:
            print(report.heading(installed_version(), found.platform, Sampler(config.host_root, scratch).sample()))
            _print_findings(findings)
            print(report.HEAD if found.platform.usable else "No model can be tried until that is mended.", flush=True)
        with runner_in(scratch / "state", config, found) as runner:
            for case in all_cases() if found.platform.usable else ():
                outcomes.append(runner.try_out(case))
                if not as_json:
                    print(printable(report.row(outcomes[-1])), flush=True)
    if as_json:
        body = {"version": installed_version(), "platform": found.platform, "findings": findings, "models": outcomes}
        print(json.dumps(body, indent=2, default=lambda value: value.model_dump()))
    raise typer.Exit(int(not outcomes or any(outcome.failure for outcome in outcomes)))


@app.command(hidden=True)
def helper(state_dir: StateDir, settings: Path = Path("/etc/jetfleet/agent.toml")) -> None:
    """Carry out the action or upgrade that the agent has asked for, as the root helper's unit does."""
    from jetfleet_agent.helper.main import run_helper

    start_logging()
    run_helper(Layout(state_dir), settings)


@app.command(hidden=True)
def before_upgrade(step: Literal["keep", "restore", "drop"], state_dir: StateDir) -> None:
    """Keep, restore or drop the copy of the state folder from before an upgrade. The root helper calls this."""
    from jetfleet_agent.state.before_upgrade import drop, keep, restore

    {"keep": keep, "restore": restore, "drop": drop}[step](Layout(state_dir))


def _print_findings(findings: Iterable["Finding"]) -> None:
    for finding in findings:
        print(printable(f"{finding.severity}: {finding.cause}\n  {finding.remedy}"))
