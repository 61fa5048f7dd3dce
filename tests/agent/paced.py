"""A scripted model whose stream a test can hold in the middle, and what a reader makes of events."""

import asyncio
import threading

from callgate.testing import ScriptedModel


class PacedModel(ScriptedModel):
    """Holds each reply at the piece of text that has a `|`, until `go_on` is set."""

    def __init__(self, *replies, **options):
        super().__init__(*replies, **options)
        self.go_on, post = threading.Event(), self._transport.post

        async def paced(*request):
            async for chunk in post(*request):
                while b"|" in chunk and not self.go_on.is_set():
                    await asyncio.sleep(0.005)
                yield chunk

        self._transport.post = paced


def text_of(events):
    """Join the text as a page does."""
    steps = {}
    for event in events:
        if event.type == "text":
            steps[event.step] = ("" if event.replaces else steps.get(event.step, "")) + event.text
    return "".join(steps.values())


def moves_of(events):
    return [(each.type, each.call.id, each.call.state) for each in events if each.type not in ("text", "run")]


async def listed(events):
    return [event async for event in events]


async def up_to(kind, events):
    """Read as far as the first event of a type, and leave the rest."""
    seen = [await anext(events)]
    while seen[-1].type != kind:
        seen.append(await anext(events))
    return seen
