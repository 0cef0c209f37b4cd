"""The device's own command that tells an application about a new engine."""

from collections.abc import Sequence
from pathlib import Path

from jetfleet_agent.host.commands import run_command
from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.runtime.launcher import child_environment
from jetfleet_agent.state.current_links import LABELS, PLAN
from jetfleet_protocol.manifest import Manifest

LAST_BYTES = 500


def run_hook(command: Sequence[str], manifest: Manifest, folder: Path, deadline_s: float) -> None:
    """Run the hook without a shell. What the server chose reaches it only as environment variables."""
    variables = {
        "JETFLEET_MODEL": manifest.name,
        "JETFLEET_VERSION": str(manifest.version),
        "JETFLEET_PLAN": str(folder / PLAN),
        "JETFLEET_LABELS": str(folder / LABELS) if manifest.task.labels else "",
    }
    ended = run_command(command, child_environment() | variables, deadline_s, LAST_BYTES)
    if ended.problem:
        said = " ".join(ended.output.split())
        raise Failed("hook_failed", f"The hook {command[0]} {ended.problem}. {said}".strip())
