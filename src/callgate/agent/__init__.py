"""The loop: plan, call, validate, execute, observe, continue."""

from callgate.agent.agent import Agent
from callgate.agent.budget import Budget

__all__ = ["Agent", "Budget"]
