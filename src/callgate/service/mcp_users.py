"""Who is calling `/mcp`."""

from fastapi import APIRouter, Request

from callgate.service import auth
from callgate.user import User

router = APIRouter()


async def mcp_user(request: Request) -> User:
    """Return the person behind a request, or raise the error to answer with."""
    return auth.with_scope(await auth._admit(request), "mcp").user
