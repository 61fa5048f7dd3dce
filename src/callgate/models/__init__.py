"""The three wire formats, and the way to a model that speaks one."""

from callgate.models.model import Model
from callgate.models.names import wire_names
from callgate.models.providers import CODECS, api_of
from callgate.models.strict import why_not_strict
from callgate.models.wire import ModelError, Usage

__all__ = ["CODECS", "Model", "ModelError", "Usage", "api_of", "why_not_strict", "wire_names"]
