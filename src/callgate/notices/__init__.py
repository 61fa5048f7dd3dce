"""Telling people and applications of waiting calls, unknown calls and alerts, at least once."""

from callgate.notices.audience import Audience
from callgate.notices.courier import Courier
from callgate.notices.webhook import Webhook

__all__ = ["Audience", "Courier", "Webhook"]
