"""The demo's tour. It runs the same commands that it prints."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.program import on_first_signal
from jetfleet_protocol.wording import counted
from jetfleet_server.cli.output import say
from jetfleet_server.demo import examples
from jetfleet_server.demo.local_fleet import LocalFleet

MODEL = "classifier"


def run_demo(folder: Path | None, devices: int, exit_after_tour: bool) -> None:
    on_first_signal(_interrupt, signal.SIGHUP)
    with ExitStack() as stack:
        folder = (folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jetfleet-demo-")))).absolute()
        fleet = stack.enter_context(LocalFleet(folder))
        try:
            say(f"Starting a server, a broker and {counted(devices, 'agent')} in {folder}.")
            fleet.start_server()
            fleet.start_devices(devices)
            _tour(fleet, folder)
            if not exit_after_tour:
                _stay(fleet)
        except KeyboardInterrupt:
            say("\nStopping the demo.")


def _tour(fleet: LocalFleet, folder: Path) -> None:
    def jetfleet(*words: str | Path) -> None:
        arguments = [str(word.relative_to(folder)) if isinstance(word, Path) else word for word in words]
        say(f"\n$ jetfleet {shlex.join(arguments)}")
        environment = os.environ | {"JETFLEET_CONFIG": str(fleet.operator_file)}
        if subprocess.run(
            [sys.executable, "-m", "jetfleet_server", *arguments], cwd=folder, env=environment
        ).returncode:
            raise JetfleetError("That step of the demo failed.", "Run it with --dir to keep the logs.")

    example = _example(folder)
    say(f"The model is {example.title}.")
    jetfleet(
        *("model", "push", example.model, "--name", MODEL, "--precision", "fp16", "--task", "classification"),
        *("--labels", example.labels, "--samples", example.samples),
    )
    jetfleet("rollout", "start", MODEL, "--wait")
    jetfleet("infer", "device-1", MODEL, example.picture)
    _as_an_application(folder, example.picture.relative_to(folder))
    jetfleet("device", "list")
    platform = fleet.devices()[0].platform
    if platform and platform.backend == "tensorrt":
        say(f"\nThe backend was {platform.software} on {platform.gpu}.")
    elif platform:
        say(f"\nThe backend was {platform.software} on the CPU, in FP32: this machine has no working TensorRT.")


def _as_an_application(folder: Path, picture: Path) -> None:
    program = f'from jetfleet_client import Client; print(Client("device-1").predict("{MODEL}", "{picture}"))'
    say(f"\nAn application on that device gives a path or a camera's frame:\n$ python -c {shlex.quote(program)}")
    if subprocess.run([sys.executable, "-c", program], cwd=folder).returncode:
        raise JetfleetError("That step of the demo failed.", "Run it with --dir to keep the logs.")


def _example(folder: Path) -> examples.Example:
    try:
        return examples.pretrained(folder)
    except ModuleNotFoundError as error:
        say(f"Cannot download the pretrained model without {error.name}, from the `demo` extra. Going on without it.")
    except Exception as error:  # the hub's client has many ways to say that there is no network
        say(f"Cannot download the pretrained model ({type(error).__name__}). Going on without it.")
    return examples.generated(folder)


def _stay(fleet: LocalFleet) -> None:
    program = shlex.quote(str(Path(sys.executable).with_name("jetfleet")))
    say(f"\nThis link signs you in to the dashboard:\n  {fleet.api.post(dict[str, str], 'sign-in-links')['url']}")
    say("\nThe fleet runs until Ctrl-C. In another terminal, try:")
    say(f"  export JETFLEET_CONFIG={shlex.quote(str(fleet.operator_file))}\n  {program} status")
    while True:
        time.sleep(3600)


def _interrupt() -> None:
    raise KeyboardInterrupt
