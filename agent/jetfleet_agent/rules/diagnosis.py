"""Decide from facts about a device what is wrong with it, and how to mend that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jetfleet_protocol.status import Finding

LOW_DISK_BYTES = 500 << 20
FULL_DISK_BYTES = 64 << 20
CLOCK_TOLERANCE_S = 300
DAMAGE_SHOWN_S = 86400
EARLIEST_POSSIBLE_TIME = 1_767_225_600  # the start of 2026, before jetfleet was written


@dataclass(frozen=True)
class Facts:
    backend: str = "tensorrt"
    problems: Mapping[str, str] = field(default_factory=dict)
    passed_over: Mapping[str, str] = field(default_factory=dict)  # TensorRT's problems, where the CPU was chosen
    pycuda_problem: str | None = None
    kernel_problem: str | None = None
    in_container: bool = False
    missing_groups: Sequence[str] = ()
    state_dir: str = ""
    writable: bool = True
    free_bytes: int = LOW_DISK_BYTES
    clock: float = EARLIEST_POSSIBLE_TIME
    clock_error_s: float | None = None
    broker_error: str | None = None
    needs_reboot: bool = False
    clone_of: str | None = None
    volatile: bool = False
    newer_database: bool = False
    failing_units: Mapping[str, str] = field(default_factory=dict)  # their states, by name
    damaged_at: float | None = None  # when agent.db was last replaced


def diagnose(facts: Facts) -> tuple[Finding, ...]:
    return tuple(
        Finding(code=code, severity=severity, cause=cause[:2000], remedy=remedy)
        for severity, code, cause, remedy in (*_of_runtime(facts), *_of_host(facts))
    )


def _of_runtime(facts: Facts) -> Iterator[tuple[str, str, str, str]]:
    for code, detail in facts.problems.items():
        yield "error", code, *_explain(code, detail, facts)
    for code, detail in facts.passed_over.items():
        if code != "missing":
            cause, remedy = _explain(code, detail, Facts(in_container=facts.in_container))
            yield "warning", code, f"Models run on the CPU. {cause}", remedy
    if facts.backend == "tensorrt" and facts.missing_groups:
        groups = ",".join(facts.missing_groups)
        cause = f"This user may not open the GPU's device files, which belong to {groups}."
        severity = "error" if facts.problems else "warning"
        yield severity, "missing_groups", cause, f"Run `sudo usermod -aG {groups} USER`, and restart the agent."
    if facts.pycuda_problem:
        cause = f"pycuda does not import ({facts.pycuda_problem}), so the CUDA driver is called directly."
        yield "warning", "no_pycuda", cause, "Models still build and serve. Run the installer again to build pycuda."
    if facts.kernel_problem:
        cause = f"The GPU's kernels failed their check, so frames are prepared with NumPy. {facts.kernel_problem}"
        remedy = "Answers are right, but slower. To check again, delete kernels.json in the state folder and restart."
        yield "warning", "no_kernels", cause, remedy


def _explain(code: str, detail: str, facts: Facts) -> tuple[str, str]:
    container = "Start the container with `--runtime nvidia`."
    if facts.backend != "tensorrt":
        return f"ONNX Runtime does not import ({detail}).", "Install the `cpu` extra, as `systemd/install --cpu` does."
    if code == "missing":
        return (
            "No Python here has the `tensorrt` module.",
            "Run `sudo apt install python3-libnvinfer`; pip has no TensorRT for a Jetson.",
        )
    if code == "import_failed":
        package = "nvidia-l4t-dla-compiler" if "libnvdla" in detail else "--reinstall python3-libnvinfer"
        remedy = container if facts.in_container else f"Run `sudo apt install {package}`."
        return f"`tensorrt` is installed but fails to import ({detail}).", remedy
    if code == "no_gpu":
        remedy = container if facts.in_container else "Reboot if JetPack was just upgraded, or check the GPU's driver."
        return f"No GPU is visible. {detail}", remedy
    remedies = {
        "library_mismatch": "Remove the other TensorRT from LD_LIBRARY_PATH and /etc/ld.so.conf.d.",
        "too_old": "Upgrade to JetPack 4.6 or later.",
        "plugin_failed": "Compile it for this TensorRT, or take it out of `plugins` in agent.toml.",
    }
    return detail, remedies.get(code, "Check `python` in agent.toml, and that it can import tensorrt.")


def _of_host(facts: Facts) -> Iterator[tuple[str, str, str, str]]:
    for unit, state in facts.failing_units.items():
        yield "error", "unit_failing", f"The unit {unit} {state}.", f"`journalctl -u {unit}` says why."
    if not facts.writable:
        cause = f"The state folder {facts.state_dir} is not writable, so no engine can be kept."
        yield "error", "unwritable", cause, "Run as its owner (sudo -u jetfleet), or check for a read-only file system."
    if facts.free_bytes < LOW_DISK_BYTES:
        severity = "error" if facts.free_bytes < FULL_DISK_BYTES else "warning"
        bound = LOW_DISK_BYTES if severity == "warning" else FULL_DISK_BYTES  # steady, so that the status is too
        cause = f"The disk of {facts.state_dir} has under {bound >> 20} MiB free."
        yield severity, "disk_full", cause, "Free some space, or lower cache_limit_mb in agent.toml."
    if facts.clock < EARLIEST_POSSIBLE_TIME or abs(facts.clock_error_s or 0) > CLOCK_TOLERANCE_S:
        minutes = round((facts.clock_error_s or 0) / 60)
        by = (
            f"{abs(minutes)} minutes {'ahead of' if minutes > 0 else 'behind'} the server's"
            if minutes
            else "years behind"
        )
        yield (
            "warning",
            "wrong_clock",
            f"The clock is {by}.",
            "Run `sudo timedatectl set-ntp true`. Serving is not affected.",
        )
    if facts.clone_of:
        cause = f"This card is a copy of {facts.clone_of}'s. Its models serve, but it stays away from the server."
        remedy = (
            "For a new identity, run `sudo systemd/install --token TOKEN --force`. Without the installer, stop the "
            "agent and run `jetfleet-agent enroll TOKEN --force`."
        )
        yield "error", "cloned", cause, remedy
    if facts.newer_database:
        cause = "agent.db is from a newer agent, and is left as it is. Results wait in memory, and jobs on files wait."
        yield (
            "warning",
            "database_newer",
            cause,
            "Install that agent again. It will send the results that the file holds.",
        )
    elif facts.volatile:
        cause = "agent.db cannot be written, so unsent results are held in memory, and jobs on files wait."
        yield "warning", "volatile", cause, "Mend the disk. If this stays, restart the agent."
    if facts.damaged_at is not None and abs(facts.clock - facts.damaged_at) < DAMAGE_SHOWN_S:
        cause = "agent.db was damaged. What could be read was kept, and other unsent results count as dropped."
        yield "warning", "database_damaged", cause, "Check the card, then delete damaged-agent.db in the state folder."
    if facts.broker_error:
        cause = f"The broker cannot be reached at {facts.broker_error}."
        yield "error", "broker_unreachable", cause, "Check the link, the firewall, and that the server is running."
    if facts.needs_reboot:
        cause = "TensorRT or JetPack changed under the serving process, which goes on with the old one."
        yield "warning", "needs_reboot", cause, "Reboot. Each model is then rebuilt, and cannot serve until that ends."
