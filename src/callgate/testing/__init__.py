"""Stand-ins for a model, for testing an application with no key and no network."""

from callgate.testing.crash import CrashReport, check_crashes
from callgate.testing.fake_provider import FakeProvider
from callgate.testing.history import Asked
from callgate.testing.script import broken, call, cut_off, delay, http_error
from callgate.testing.scripted_model import ScriptedModel

__all__ = [
    "Asked",
    "CrashReport",
    "FakeProvider",
    "ScriptedModel",
    "broken",
    "call",
    "check_crashes",
    "cut_off",
    "delay",
    "http_error",
]
