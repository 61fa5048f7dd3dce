"""The HTTP API and the approvers' console, as one ASGI app."""

from typing import TYPE_CHECKING, Any

from callgate.errors import needs_extra
from callgate.notices import Webhook
from callgate.service.oauth import OAuth

if TYPE_CHECKING:
    from callgate.service.app import create_app

__all__ = ["OAuth", "Webhook", "create_app"]


def __getattr__(name: str) -> Any:
    if name == "create_app":  # Reading an application's TOML file needs no web framework.
        with needs_extra("serve"):
            from callgate.service.app import create_app

        return create_app
    raise AttributeError(f"module 'callgate.service' has no attribute {name!r}")
