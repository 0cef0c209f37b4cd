"""The environment and limits of the commands that the helper runs."""

from jetfleet_agent.host.commands import Ended, run_command

LAST_BYTES = 2000
SYSTEMCTL_DEADLINE_S = 120
ENVIRONMENT = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}


def systemctl(*words: str, deadline_s: float = SYSTEMCTL_DEADLINE_S) -> Ended:
    return run_command(["systemctl", *words], ENVIRONMENT, deadline_s, LAST_BYTES)
