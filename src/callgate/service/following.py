"""Routes for following a run's events."""

from fastapi import APIRouter

router = APIRouter()
