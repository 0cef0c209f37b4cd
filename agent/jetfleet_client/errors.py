"""Everything that the client raises."""


class InferenceError(Exception):
    """A request failed. `retryable` says whether the same request can succeed later."""

    retryable = False

    def __init__(self, message: str, kind: str = "failed") -> None:
        super().__init__(message)
        self.kind = kind


class BadInput(InferenceError):
    """The inputs' names, types or shapes are not the model's."""


class UnknownModel(InferenceError):
    """No model of that name is active on this device."""


class Unavailable(InferenceError):
    """The serving process, or this model in it, cannot answer now."""

    retryable = True


class Rebuilding(Unavailable):
    """The model's engine is being built again, as after a JetPack upgrade."""


def error_for(kind: str, message: str) -> InferenceError:
    classes = {
        "bad_input": BadInput,
        "unknown_model": UnknownModel,
        "swapping": Unavailable,
        "crashing": Unavailable,
        "busy": Unavailable,
        "rebuilding": Rebuilding,
    }
    return classes.get(kind, InferenceError)(message, kind)
