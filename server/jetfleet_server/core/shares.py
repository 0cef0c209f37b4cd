"""Read a share as people type it."""

import re


def share_in(text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+)\s*(%?)", text.strip())
    if not found or (not found[2] and float(found[1]) >= 1):
        raise ValueError(f"{text[:80]!r} is not a share. Write it as 2% or 0.02.")
    return float(found[1]) / (100 if found[2] else 1)
