"""Run the models that jetfleet serves on this device. Needs Python 3.6 or later, and NumPy."""

from jetfleet_client.answer import Answer
from jetfleet_client.client import Client, FrameSession, Result, Session
from jetfleet_client.errors import BadInput, InferenceError, Rebuilding, Unavailable, UnknownModel

__all__ = [
    "Answer",
    "BadInput",
    "Client",
    "FrameSession",
    "InferenceError",
    "Rebuilding",
    "Result",
    "Session",
    "Unavailable",
    "UnknownModel",
]
