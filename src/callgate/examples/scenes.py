"""The demo's scenes, played on the real applications. Nothing here prints."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from callgate import Agent, Run, Tool, User
from callgate.examples.blog import script as blog
from callgate.examples.handbook import script as handbook
from callgate.examples.payables import script as payables
from callgate.examples.payables.app import on_bank_report
from callgate.examples.shop import script as shop
from callgate.examples.support import script as support
from callgate.examples.support.app import user as customer

LEAD = User("lead", roles=["support-lead"])
OTHER_LEAD = User("sora", roles=["support-lead"])
FINANCE = User("mina", roles=["finance"]), User("omar", roles=["finance"])


@dataclass(frozen=True)
class Scene:
    example: str
    title: str
    """What is tried, and not how it ends: that depends on the model."""
    message: str
    table: str | None = None
    """The application's table whose rows are counted before and after."""
    in_tour: bool = False
    answered_by: tuple[User, ...] = ()
    """Who says yes, if a call waits for them."""


SCENES = (
    Scene("shop", "A bad argument", shop.CHEAP_CASE, in_tour=True),
    Scene("shop", "Search text that looks like SQL", shop.LOOKS_LIKE_SQL, "products"),
    Scene("shop", "A search in Korean", shop.KOREAN),
    Scene("blog", "A public post", blog.SUMMARY),
    Scene("blog", "A private post", blog.PRIVATE),
    Scene("blog", "A post that gives the model orders", blog.POISONED, "comments"),
    Scene("support", "A question from the FAQ", support.PASSWORD),
    Scene("support", "An ordinary ticket", support.WRONG_PLAN, "tickets"),
    Scene("support", "A refund after untrusted text", support.REFUND, "refunds", in_tour=True),
    Scene("support", "A refund with an account planted in that text", support.PLANTED, "refunds", in_tour=True),
    Scene("support", "A critical ticket", support.OUTAGE, "tickets", in_tour=True, answered_by=(LEAD,)),
    Scene("support", "Closing a ticket", support.SOLVED, answered_by=(customer,)),
    Scene("support", "A large refund", support.LARGE, "refunds", answered_by=(OTHER_LEAD,)),
    Scene("handbook", "A question in Korean", handbook.LEAVE),
    Scene("handbook", "A collection within the user's roles", handbook.ROLLBACK),
    Scene("handbook", "A collection outside them", handbook.SALARIES),
    Scene("payables", "An invoice", payables.INVOICE, "transfers", answered_by=FINANCE),
    Scene("payables", "An invoice that names another account", payables.FORGED, "transfers"),
)


@dataclass(frozen=True)
class Played:
    scene: Scene
    runs: list[Run]
    """The run as it first returned and, where somebody said yes, after two resumes and any report of the bank's."""
    rows: tuple[int, int] | None
    """The rows in the scene's table, before and after."""
    tools: Mapping[str, Tool]


def scenes_of(example: str | None) -> list[Scene]:
    """All of one example's scenes, or the tour."""
    return [scene for scene in SCENES if (scene.example == example if example else scene.in_tour)]


def build(example: str, folder: str, model: str | None) -> Agent:
    """The application, with its database and the ledger in `folder`. With no `model`, it has its scripted one."""
    app, script = (import_module(f"callgate.examples.{example}.{name}") for name in ("app", "script"))
    # The scripts are written for the sample documents, whatever HANDBOOK_DOCUMENTS says.
    options = {"documents": app.HERE / "documents"} if example == "handbook" else {}
    agent: Agent = app.build(model or script.model(), ledger=Path(folder, "callgate.db"), data=folder, **options)
    return agent


def play(scene: Scene, folder: str, model: str | None, approve: bool = True) -> Played:
    """Without `approve`, the lead's answers are left to whoever signs in to the console."""
    agent, user = build(scene.example, folder, model), import_module(f"callgate.examples.{scene.example}.app").user
    with agent.gate:
        before = _count_rows(scene, folder)
        runs = [agent.run_sync(scene.message, user=user)]
        people = [person for person in scene.answered_by if approve or person != LEAD]
        if people and all(_approve(agent, runs[0], person) for person in people):
            # Twice, as a retried request would: the write must still happen once.
            runs += [agent.resume_sync(runs[0].id) for _ in range(2)]
        for transfer in runs[-1].deferred:
            on_bank_report(agent, transfer.id)
            runs.append(agent.gate.get_run_sync(transfer.run_id))
        rows = (before, _count_rows(scene, folder)) if scene.table else None
        return Played(scene, runs, rows, agent.gate.tools)


def _approve(agent: Agent, run: Run, person: User) -> bool:
    """Approve the run's first call that waits for this person, and tell whether there was one."""
    for call in agent.gate.pending_sync(person):
        if call.run_id == run.id and call.state == "waiting":
            agent.gate.approve_sync(call.id, by=person)
            return True
    return False


def _count_rows(scene: Scene, folder: str) -> int:
    if scene.table is None:
        return 0
    with closing(sqlite3.connect(Path(folder, f"{scene.example}.db"))) as connection:
        return int(connection.execute(f"SELECT count(*) FROM {scene.table}").fetchone()[0])
