"""A cold build, a second device's with the shared timing cache, and a retrained version's, by real agents.

python -m benchmarks.builds --python /usr/bin/python3    # one that has tensorrt
"""

import argparse
import re
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

from benchmarks.serving import write_resnet
from tests.support import models
from tests.support.fleet import Device, Fleet, Site, wait_for

BUILD_TIMEOUT_S = 3600

Profile = tuple[float, dict[str, float]]


def profile(device: Device, name: str, version: int) -> Profile:
    """Seconds in all as the agent reports them, and in each phase of its build log."""
    wait_for(
        lambda: device.model(name).get("version") == version and device.model(name)["state"] == "serving",
        "the build",
        BUILD_TIMEOUT_S,
    )
    total = wait_for(lambda: [event for event in device.events("built") if event["version"] == version])[0]["seconds"]
    building = (device.state / f"logs/{name}.log").read_text().partition("Checking")[0]
    marks = [
        (0, "starting Python"),
        *((float(at), phase) for at, phase in re.findall(r"^([\d.]+) s: (.+)", building, re.M)),
    ]
    phases = {phase: end - start for (start, phase), (end, _) in pairwise(marks)}
    return total, phases | {"the agent's files and checksums": total - marks[-1][0]}


def measure(site: Site, model: Path, python: str) -> dict[str, Profile]:
    first, builds = site.device(backend="tensorrt", python=python), {}
    site.roll_out(site.push(model, "--precision", "fp16"), "--allow-weak-check")
    builds["cold"] = profile(first, site.name, 1)
    wait_for(lambda: "Shared the timing cache" in first.log)
    second = site.device(backend="tensorrt", python=python)
    builds["second device"] = profile(second, site.name, 1)
    retrained = models.retrained(model, model.with_stem(f"{model.stem}-retrained"))
    site.roll_out(site.push(retrained, "--precision", "fp16"), "--select", f"id={first.id}", "--allow-weak-check")
    builds["retrained"] = profile(first, site.name, 2)
    return builds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True)
    parser.add_argument("--depths", nargs="*", type=int, default=[18, 50])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Fleet(folder := Path(scratch)) as fleet:
        for depth in options.depths:
            with redirect_stdout(sys.stderr), fleet.site(folder) as site:  # it prints the agents' logs
                builds = measure(site, write_resnet(folder, depth, 1), options.python)
            for title, (total, phases) in builds.items():
                print(f"ResNet-{depth}, {title}: {total} s, {total / builds['cold'][0]:.2f} of cold")
                print("".join(f"  {seconds:5.1f} s {phase}\n" for phase, seconds in phases.items()), end="", flush=True)


if __name__ == "__main__":
    main()
