import subprocess
import sys

from typer.testing import CliRunner

from jetfleet_server.cli.main import command_line
from tests.support.fleet import run


def test_the_list_of_commands_reads_the_same_whether_or_not_they_are_loaded():
    listed, loaded = (CliRunner().invoke(app, ["--help"]).output for app in (command_line(()), command_line()))
    assert "rollout" in listed
    assert sorted(listed.splitlines()) == sorted(loaded.splitlines())


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "jetfleet_server", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"cryptography", "httpx", "numpy", "pydantic", "sqlalchemy"}


def test_the_shell_completes_inside_a_command():
    asked = {"_JETFLEET_COMPLETE": "complete_bash", "COMP_WORDS": "jetfleet model pu", "COMP_CWORD": "2"}
    assert run("jetfleet_server", env=asked).stdout.split() == ["push"]
