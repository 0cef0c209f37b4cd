"""Class names, from the lists that people keep them in."""

import ast
import csv
import json
import re
from pathlib import Path

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.program import one_line
from jetfleet_protocol.textfiles import read_text

MAX_LITERAL_CHARS = 1 << 20
_COMMENT = re.compile(r"(^|\s)(#\s.*|#$)|^(#|//).*")
_YAML_NAMES = re.compile(r"^names\s*:(.*\n(?:(?:[ \t\]#-].*)?\n)*)", re.M)
_NUMBERED = re.compile(r"(\d{1,6})(?:\s*[:,;=\t]\s*|[.)]?\s+)(\S.*)")


def read_labels(path: Path) -> list[str]:
    text = read_text(path).strip()
    if names := _YAML_NAMES.search(text + "\n"):
        text = _from_yaml(names[1])
    is_literal = text.startswith("{") or re.match(r"""\[\s*["']""", text)
    labels = labels_in_literal(text) if is_literal else _listed(text, path)
    if not labels:
        raise JetfleetError(
            f"{path} holds no list of labels.", "Write one label a line, or a JSON list, or an object keyed 0, 1, 2."
        )
    return labels


def labels_in_literal(text: str) -> list[str]:
    """Read labels from JSON, or from the Python repr in YOLO exports.

    Return none unless it is a list or a numbered map.
    """
    try:
        try:
            value = json.loads(text)
        except ValueError:
            value = ast.literal_eval(text[:MAX_LITERAL_CHARS])
        if isinstance(value, dict):
            numbered = {int(key): name for key, name in value.get("id2label", value).items()}
            value = [numbered[index] for index in range(len(numbered))]
    except (ValueError, SyntaxError, TypeError, KeyError, AttributeError, RecursionError, MemoryError):
        return []
    return list(map(_tidy, value)) if isinstance(value, list) and all(isinstance(v, str) for v in value) else []


def _from_yaml(block: str) -> str:
    """The `names` of an Ultralytics data file, as a plain list."""
    lines = [_COMMENT.sub("", line.strip()).strip() for line in block.split("\n")]
    joined = " ".join(lines).strip()
    items = joined[1:-1].split(",") if joined.startswith("[") else [line.removeprefix("- ") for line in lines]
    return "".join(f"{_unquoted(item.strip())};\n" for item in items)


def _listed(text: str, path: Path) -> list[str]:
    lines = [kept for line in text.split("\n") if (kept := _COMMENT.sub("", line.strip()).strip(" \t,;"))]
    numbered = [_NUMBERED.fullmatch(line) for line in lines]
    if len(lines) > 1 and all(numbered):
        names = {int(found[1]): found[2] for found in numbered if found}
        if sorted(names) == list(range(len(lines))):
            return [_tidy(_unquoted(names[index])) for index in range(len(lines))]
        if min(names) <= 1 and len(names) == len(lines):
            lacking = next(index for index in range(len(lines)) if index not in names)
            raise JetfleetError(
                f"{path} numbers its labels and has none for {lacking}, so a class may be a number or a line.",
                "Add a line for every class from 0, or remove the numbers.",
            )
    # DeepStream separates with semicolons. Commas do so only in a file of one line: ImageNet's names hold commas.
    separator = "," if len(lines) == 1 and ";" not in lines[0] else ";"
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines)
    return [_tidy(cell) for row in rows for cell in row if cell.strip()]


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"" else name


def _tidy(label: str) -> str:
    return one_line(label.replace("\ufeff", ""))
