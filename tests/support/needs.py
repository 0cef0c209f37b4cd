import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def skip_for_want_of(thing):
    if os.environ.get("JETFLEET_TEST_NO_SKIPS"):
        pytest.fail(f"CI must provide {thing}")
    pytest.skip(f"needs {thing}")


def other_python(version):
    python = ROOT / ".pythons" / version / "bin/python"
    if not any(python.parents[1].glob("lib/*/site-packages/onnxruntime")):
        skip_for_want_of(f"Python {version}, which scripts/test takes from PATH, pyenv or micromamba")
    return python


def downloaded(make, *arguments):
    """Call something that fetches from the model hub."""
    try:
        return make(*arguments)
    except OSError as error:
        skip_for_want_of(f"a pretrained model from huggingface.co ({type(error).__name__})")
