"""Read stored files back, in place of the references that messages and calls hold."""

import base64
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from callgate.files import File
from callgate.gate import history
from callgate.gate.outputs import files_of
from callgate.ledger import Transaction, files, queries
from callgate.ledger.rows import MessageRow
from callgate.models import attachments
from callgate.models.wire import Api, Item

Read = Callable[[Callable[[Transaction], Any]], Awaitable[Any]]
"""Runs a query on the ledger."""


def has_references(message: MessageRow) -> bool:
    """Tell whether a message refers to a stored file. What a model or a tool's schema wrote never does."""
    return message.role not in ("assistant", "offer") and attachments.has_references(message.items)


async def items_of(read: Read, message: MessageRow) -> list[Item]:
    """Return a stored message's items as the provider gets them."""
    items = history.items_of(message)
    if has_references(message):
        await fill_in(read, message.tenant, message.conversation, items, history.codec_of(message).api)
    return items


async def fill_in(read: Read, tenant: str, conversation: str, items: list[Item], api: Api) -> None:
    """Replace the references in a conversation's items by the provider's own image and PDF parts."""
    if references := attachments.references_in(items):
        attachments.fill_in(items, api, await read(lambda tx: _base64_of(tx, tenant, conversation, references)))


def of_call(tx: Transaction, call_id: str) -> list[File]:
    """Return the files of a call's result, unless they were purged."""
    call = queries.call(tx, call_id)
    found = _base64_of(tx, call.tenant, call.conversation, references := files_of(call))
    return [
        File(base64.b64decode(data), each["media_type"], name=each["name"], trusted=each["trusted"])
        for each in references
        if (data := found.get(each["sha256"]))
    ]


def _base64_of(tx: Transaction, tenant: str, conversation: str, references: Sequence[Item]) -> dict[str, str]:
    return files.base64_of(tx, tenant, conversation, (each["sha256"] for each in references))
