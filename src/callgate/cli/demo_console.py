"""`demo --console`: the console on the demo's runs, with their approvals left to you."""

import signal
from contextlib import ExitStack

from callgate.agent import Agent
from callgate.cli import terminal
from callgate.errors import ConfigError, needs_extra
from callgate.examples import scenes
from callgate.examples.support.script import LARGE
from callgate.gate.gate import runtime_of
from callgate.ledger import access
from callgate.user import User

with needs_extra("serve"):
    from callgate.service import create_app, server

_WRITERS = ("support", "blog", "payables")
"""The examples that have a write, and so may wait."""


def serve(example: str | None, folder: str, model: str | None, port: int) -> None:
    with server.listen("127.0.0.1", port) as listener, ExitStack() as stack:
        # A real model is paid for, so it plays only the tour.
        chosen = scenes.scenes_of(example) if example or model else scenes.SCENES
        # The inbox has the oldest call first, and the large refund has the most to show.
        for scene in sorted(chosen, key=lambda scene: (scene.message != LARGE, scene.example != "support")):
            with terminal.spinner(scene.title):
                run = scenes.play(scene, folder, model, approve=False).runs[-1]
            if run.status == "failed":
                raise ConfigError(f"The scene {scene.title!r} failed. {run.reason}")
        agents = [scenes.build(name, folder, model) for name in _WRITERS]
        for agent in agents:
            stack.enter_context(agent.gate)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the folder is removed then too.
        _greet(agents[0], server.url_of(listener), len(chosen), model)
        server.run(create_app(agents), listener)


def _greet(agent: Agent, url: str, runs: int, model: str | None) -> None:
    asks = [ask for call in agent.gate.pending_sync() for ask in call.asks]
    roles = sorted({*scenes.LEAD.roles, *(role for ask in asks for role in ask.roles)})
    waiting = agent.gate.pending_sync(User(scenes.LEAD.id, roles))
    ledger = runtime_of(agent.gate).ledger
    _, secret = ledger.write_blocking(lambda tx: access.create_key(tx, scenes.LEAD.id, ["approve", "audit"], roles))
    terminal.say(f"Played {runs} runs with {model or 'a scripted model'}. The gate, the tools and the ledger are real.")
    for call in waiting:
        terminal.say("Waiting for you: ", (call.tool, "bold"), f" for {call.user}")
    terminal.write(f"\nOpen {url}/console and sign in with this key:\n\n  {secret}\n\n")
    terminal.say(("Ctrl-C stops it and deletes the demo's data.", "dim"))
