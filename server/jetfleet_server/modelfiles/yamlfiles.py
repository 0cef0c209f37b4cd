"""Read YAML, with every value as text, so that a label such as `no` or `007` stays as it was written."""

from pathlib import Path
from typing import Any

import yaml

from jetfleet_protocol.errors import JetfleetError

MAX_YAML_CHARS = 2_000_000


def load_yaml(text: str, path: Path) -> Any:
    if len(text) > MAX_YAML_CHARS:
        raise JetfleetError(f"{path} has over {MAX_YAML_CHARS:,} characters of YAML.", "Name the file that you meant.")
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('"<unicode string>", ', "").split())[:300]
        raise JetfleetError(f"{path} is not valid YAML: {problem}.", "Correct it, and indent with spaces.") from None
