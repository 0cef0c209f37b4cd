"""Judge a camera by a few pixels of each frame."""

import numpy as np

from jetfleet_protocol.tensors import Array

BLACK_LEVEL = 24  # video's black is 16, and a covered sensor adds noise
LIT_SHARE = 0.05  # a clock that the camera writes into its picture may cover this much


def camera_faults(thumbnail: Array, last: Array | None) -> dict[str, int]:
    """Count one picture for a summary. A live sensor's noise never gives the same pixels twice."""
    black = np.count_nonzero(thumbnail > BLACK_LEVEL) <= LIT_SHARE * thumbnail.size
    frozen = not black and last is not None and np.array_equal(thumbnail, last)
    return {"pictures": 1, "black": int(black), "frozen": int(frozen)}
