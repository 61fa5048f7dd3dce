"""The gate as an MCP server over Streamable HTTP, at `/mcp`."""

from fastapi import FastAPI

from callgate.service.state import Service


def add_to(api: FastAPI, service: Service) -> None:
    """Add the gateway's routes."""
