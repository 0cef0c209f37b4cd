"""Finding NaN and infinity in a model's answers, at a bounded cost."""

import math
import time
from typing import Container, Optional

from jetfleet_client.wire import Tensor, to_array
from jetfleet_runtime import casts
from jetfleet_runtime.backend import Tensors

BYTES_PER_S = 20e6 if casts.HAS_NUMPY else 2e5  # about 1% of a desktop core either way
ANSWERS_AFTER_A_FIND = 200


class FiniteCheck:
    """Checks every small answer, and a sample of large ones.

    After a find it checks all of them, to count the errors.
    """

    def __init__(self) -> None:
        self._due = 0.0
        self._suspect = 0

    @property
    def found_lately(self) -> bool:
        return self._suspect > 0

    def bad_output(self, outputs: Tensors, infinite: Optional[Container[str]]) -> Optional[str]:
        """Name an output that is not finite.

        `infinite` names those in which the reference has infinities; None means any.
        """
        now = time.monotonic()
        if now < self._due and not self._suspect:
            return None
        self._due = now + sum(len(tensor.data) for tensor in outputs.values()) / BYTES_PER_S
        for name, tensor in outputs.items():
            if not is_finite(tensor, infinite is None or name in infinite):
                self._suspect = ANSWERS_AFTER_A_FIND
                return name
        self._suspect = max(0, self._suspect - 1)
        return None


def is_finite(tensor: Tensor, allow_infinity: bool = False) -> bool:
    if not tensor.dtype.startswith("float"):
        return True
    if casts.HAS_NUMPY:
        import numpy as np

        values = to_array(tensor)
        return bool(not np.isnan(values).any() if allow_infinity else np.isfinite(values).all())
    values = casts.values_of(tensor)
    return not any(map(math.isnan, values)) if allow_infinity else all(map(math.isfinite, values))
