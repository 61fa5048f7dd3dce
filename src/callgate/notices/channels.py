"""Sending notices to people through Apprise: to mail, Slack, Teams and all else that it has a URL for."""

import asyncio
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from callgate.blocking import in_thread
from callgate.errors import ConfigError, needs_extra
from callgate.forks import PerProcess
from callgate.ledger.outbox import Notice
from callgate.notices import wording
from callgate.notices.receiver import Failure, Outcome, identify
from callgate.user import check_name

with needs_extra("notify"):
    from apprise import Apprise, AppriseAsset, NotifyBase, NotifyFormat, NotifyType, PersistentStoreMode

_SECONDS = 30.0
_EXAMPLE = "as in mailtos://user:password@example.com or finance,legal=slack://TOKEN_A/TOKEN_B/TOKEN_C"
_ANOTHER_URL = re.compile(r"[,;\s](?:[^\s,;=&?/]*=)?\w+://")
_causes: ContextVar[list[str] | None] = ContextVar("causes", default=None)


class Channel:
    """One Apprise URL. With `roles`, it hears only of what one of those roles can act on."""

    at_once = 1
    waits: tuple[float, ...] = (1, 5, 15, 30, 60, 120, 300, 600, 900, 1800, *[3600] * 72)

    def __init__(self, url: str, service: NotifyBase, roles: frozenset[str]) -> None:
        self.roles, self._service = roles, service
        kind = type(service).__name__.removeprefix("Notify").lower()
        self.id, self.name = identify(kind, url, *sorted(roles))
        self._format = service.resolve_format(NotifyFormat.TEXT)
        self._escape: Callable[[str], str] = wording.without_markup
        if kind == "email":
            self._escape = str  # Nothing in it is markup, and Apprise escapes the text if the URL asks for HTML.
            service.request_rate_per_sec = 0  # Apprise would send one a second. A busy mail server says so itself.
        self._in_use = PerProcess(threading.Lock)

    async def send(self, notice: Notice, public_url: str | None) -> Outcome | Failure:
        if notice.event.outcome == "unknown" and notice.call and notice.call.state == "running":
            return Outcome.TOO_EARLY
        if not wording.is_for(notice, self.roles):
            return Outcome.NOT_WANTED
        async with asyncio.timeout(_SECONDS):
            return await in_thread(self._notify, notice, public_url)

    def _notify(self, notice: Notice, public_url: str | None) -> Outcome | Failure:
        message, is_markdown = wording.message_of(notice), self._format == NotifyFormat.MARKDOWN
        title, body = self._escape(message.title), message.body(public_url, self._escape, is_markdown=is_markdown)
        # A thread can't be stopped, so an earlier attempt may still be using the service.
        if not self._in_use.get().acquire(timeout=_SECONDS / 2):
            raise TimeoutError
        try:
            with _unlogged() as causes:
                written_as = NotifyFormat.MARKDOWN if is_markdown else NotifyFormat.TEXT
                if self._service.notify(body=body, title=title, notify_type=NotifyType.WARNING, body_format=written_as):
                    return Outcome.DELIVERED
        finally:
            self._in_use.get().release()
        cause = causes[0] if causes else "The notice was refused."
        return Failure(cause, is_overloaded=cause == "HTTP 429")


def read_channels(notify: Any) -> list[Channel]:
    """Read URLs, each of which may start with `ROLE,ROLE=`. No error quotes one, since it holds a secret."""
    given = list(notify) if isinstance(notify, Iterable) and not isinstance(notify, str) else [notify]
    services: dict[str, NotifyBase] = {}
    roles_of: dict[str, frozenset[str]] = {}
    for number, text in enumerate(given, 1):
        which = f"Notify URL {number}" if len(given) > 1 else "The notify URL"
        if not isinstance(text, str) or "://" not in text:
            raise ConfigError(f"{which} must be one of Apprise's, {_EXAMPLE}.")
        head, _, rest = text.strip().partition("://")
        if _ANOTHER_URL.search(rest):  # The first server would be sent the second URL, and its secret.
            raise ConfigError(
                f"{which} holds a second one. Give each by itself, or part them with spaces in CALLGATE_NOTIFY."
            )
        listed, is_narrowed, scheme = head.rpartition("=")
        url, roles = f"{scheme.strip()}://{rest}", frozenset(filter(None, map(str.strip, listed.split(","))))
        if is_narrowed and not roles:
            raise ConfigError(f"{which} has no role before its =. Name one, or drop the =.")
        for role in roles:
            check_name("A role", role)
        if (service := _service_at(url)) is None:
            raise ConfigError(
                f"Apprise can't use {which[0].lower()}{which[1:]}. Check its scheme and its parts, {_EXAMPLE}."
            )
        # A URL that is given twice hears of each thing once.
        earlier = roles_of.get(url, roles)
        services[url], roles_of[url] = service, roles | earlier if roles and earlier else frozenset()
    return [Channel(url, service, roles_of[url]) for url, service in services.items()]


def _service_at(url: str) -> NotifyBase | None:
    asset = AppriseAsset(
        app_id="callgate",
        app_desc="callgate",
        app_url="",
        image_url_mask="",
        image_url_logo="",
        image_path_mask=False,
        storage_mode=PersistentStoreMode.MEMORY,
        http_redirects=False,
        interpret_emojis=False,
    )
    with _unlogged():
        try:
            return Apprise.instantiate(url, asset=asset)
        except Exception:  # Its message may quote the URL.
            return None


@contextmanager
def _unlogged() -> Iterator[list[str]]:
    """Hold back the libraries' log records, which quote URLs and messages. Give the causes of failure found in them."""
    causes: list[str] = []
    token = _causes.set(causes)
    try:
        yield causes
    finally:
        _causes.reset(token)


def _hold_back(record: logging.LogRecord) -> bool:
    if (causes := _causes.get()) is None:
        return True  # It is the application's own use of the library.
    if record.levelno >= logging.WARNING:
        if error := sys.exception():
            causes.append(type(error).__name__)
        elif status := re.search(r"error=(\d{3})\b", record.getMessage()):
            causes.append(f"HTTP {status[1]}")
    return False


for _name in ("apprise", "urllib3.connection", "urllib3.connectionpool", "urllib3.util.retry"):
    logging.getLogger(_name).addFilter(_hold_back)
