"""Class names, from the lists that people keep them in."""

import ast
import csv
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.program import one_line
from jetfleet_protocol.textfiles import read_text
from jetfleet_server.modelfiles.yamlfiles import load_yaml

MAX_LITERAL_CHARS = 1 << 20
_COMMENT = re.compile(r"(^|\s)(#\s.*|#$)|^(#|//).*")
MAX_LABELS = 100_000
ENCODINGS = "Save it as UTF-8, or name its encoding, as in --encoding cp1252, shift_jis, gbk or utf-16."
_YAML_NAMES = re.compile(r"^(?:\{.*[{,\s])?names\s*:", re.M)
_LABEL_MAP = re.compile(r"^\s*item\s*:?\s*\{", re.M)
_NUMBERED = re.compile(r"(\d{1,6})(?:\s*[:,;=\t]\s*|[.)]?\s+)(\S.*)")


class Labels(NamedTuple):
    names: list[str]
    from_one: bool = False  # the first has the id 1, which may or may not be the model's class 0


def read_labels(path: Path, encoding: str | None = None) -> Labels:
    text = read_text(path, encoding, ENCODINGS)
    if _LABEL_MAP.search(text):
        return _from_label_map(text, path)
    if _YAML_NAMES.search(text):
        document = load_yaml(text, path)
        labels = _as_labels(document.get("names") if isinstance(document, dict) else None)
    elif (text := text.strip()).startswith("{") or re.match(r"""\[\s*["']""", text):
        labels = labels_in_literal(text)
    else:
        labels = _listed(text, path)
    if not labels:
        raise JetfleetError(
            f"{path} holds no list of labels.", "Write one label a line, or a list, or a map keyed 0, 1, 2."
        )
    return Labels(labels)


def labels_in_literal(text: str) -> list[str]:
    """Read labels from JSON, or from the Python repr in YOLO exports.

    Return none unless it is a list or a numbered map.
    """
    try:
        try:
            value = json.loads(text)
        except ValueError:
            value = ast.literal_eval(text[:MAX_LITERAL_CHARS])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return []
    return _as_labels(value.get("id2label", value) if isinstance(value, dict) else value)


def _as_labels(value: Any) -> list[str]:
    if isinstance(value, dict):
        numbered = {str(key): name for key, name in value.items()}
        value = [numbered.get(str(index)) for index in range(len(numbered))]
    return list(map(_tidy, value)) if isinstance(value, list) and all(isinstance(v, str) for v in value) else []


def _from_label_map(text: str, path: Path) -> Labels:
    """Read TensorFlow's label_map.pbtxt. An id that it skips, as COCO's map does, gets its number as a label."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    schema = """name: "map" message_type { name: "Item"
        field { name: "name" number: 1 type: TYPE_STRING } field { name: "id" number: 2 type: TYPE_INT32 }
        field { name: "display_name" number: 3 type: TYPE_STRING } }
        message_type { name: "Map" field { name: "item" number: 1 label: LABEL_REPEATED type_name: "Item" } }"""
    (pool := descriptor_pool.DescriptorPool()).Add(text_format.Parse(schema, descriptor_pb2.FileDescriptorProto()))
    label_map: Any = message_factory.GetMessageClass(pool.FindMessageTypeByName("Map"))()
    try:
        items = text_format.Parse(text, label_map, allow_unknown_field=True).item
    except (text_format.ParseError, RecursionError) as error:
        remedy = "Write each as item { id: 1 name: 'helmet' }."
        raise JetfleetError(f"{path} is not a valid label map: {str(error)[:200].rstrip('.')}.", remedy) from None
    names = {item.id: _tidy(item.display_name or item.name) for item in items if item.HasField("id")}
    if not (names and len(names) == len(items) and all(names.values()) and 0 <= min(names) <= max(names) < MAX_LABELS):
        raise JetfleetError(f"{path} has an item with no name, or with no id of its own.", "Give each item both.")
    first = min(1, *names)
    return Labels([names.get(number, str(number)) for number in range(first, max(names) + 1)], from_one=first == 1)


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
