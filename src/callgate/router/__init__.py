"""Find the few tools of a large catalogue that matter to a request."""

from callgate.router.ranking import Router

__all__ = ["Router"]
