"""Send requests to a model in one of three wire formats, and read its replies."""

from callgate.models.model import Model
from callgate.models.names import wire_names
from callgate.models.providers import CODECS, api_of
from callgate.models.strict import why_not_strict
from callgate.models.wire import ModelError, Usage
from callgate.models.workarounds import alternate_roles

__all__ = ["CODECS", "Model", "ModelError", "Usage", "alternate_roles", "api_of", "why_not_strict", "wire_names"]
