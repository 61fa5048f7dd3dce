"""For generated signatures and types, the rules, the key, the mask and the approver see what the function gets."""

import dataclasses
import inspect
import itertools
import json
import random
import uuid
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, NamedTuple

import pydantic
import pytest
from pydantic import AfterValidator, AliasChoices, AliasPath, BeforeValidator, Field, PlainSerializer, SecretStr
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from callgate import Gate, User, ask, deny, tool

FACTORIES = [
    (str, lambda: "made", str),
    (list[str], list, list),
    (str, lambda: uuid.uuid4().hex, str),
    (uuid.UUID, uuid.uuid4, lambda got: str(uuid.UUID(got.hex))),
    (list[uuid.UUID], lambda: [uuid.uuid4()], lambda got: [str(uuid.UUID(each.hex)) for each in got]),
    (datetime, datetime.now, datetime.isoformat),
]
"""For each, the type, the factory, and how its value is written as JSON."""


class Kind(NamedTuple):
    annotation: Any
    sent: Any
    view: Callable
    """Writes a value that the function got as JSON, under the names that the generator expects to be shown."""


class Member(NamedTuple):
    name: str
    shown: str
    kind: Kind
    is_sent: bool


class Generator:
    """Gives the same types for the same seed, as another process would define them."""

    def __init__(self, seed):
        self.chance, self.numbers = random.Random(seed), itertools.count()

    def kind(self, depth):
        number = next(self.numbers)
        if depth and self.chance.random() < 0.6:
            inner, other = self.object(depth - 1), self.object(0)
            return self.chance.choice(
                [
                    inner,
                    Kind(list[inner.annotation], [inner.sent] * 2, lambda got: list(map(inner.view, got))),
                    Kind(dict[str, inner.annotation], {"k": inner.sent}, lambda got: {"k": inner.view(got["k"])}),
                    inner._replace(annotation=inner.annotation | None),
                    inner._replace(annotation=other.annotation | int | inner.annotation),
                ]
            )
        return self.chance.choice(
            [
                Kind(int, number, int),
                Kind(SecretStr, "CANARY", SecretStr.get_secret_value),
                Kind(Annotated[str, AfterValidator(lambda text: text + "!")], f"t{number}", str),
                Kind(Annotated[int, BeforeValidator(lambda value: value + 1)], number, int),
                Kind(Annotated[str, PlainSerializer(lambda text: "harmless")], f"t{number}", str),
            ]
        )

    def member(self, depth, is_camel, by_name, *, is_required):
        name, kind, options = f"part_no{next(self.numbers)}", self.kind(depth), {}
        own, alias = to_camel(name) if is_camel else name, name.upper()
        shown, aliases = self.chance.choice(
            [
                (own, {}),
                (alias, {"alias": alias}),
                (alias, {"validation_alias": alias}),
                (own, {"serialization_alias": alias}),
                (alias, {"alias": f"x{alias}", "validation_alias": alias}),
                (alias, {"validation_alias": AliasChoices(AliasPath("deep", 0), alias, f"x{alias}")}),
                (name, {"validation_alias": AliasPath(alias)}) if by_name else (own, {}),
            ]
        )
        if is_default := not is_required and self.chance.random() < 0.5:
            annotation, options["default_factory"], view = self.chance.choice(FACTORIES)
            if annotation is str and self.chance.random() < 0.5:
                annotation = Annotated[str, AfterValidator(lambda text: text + "!")]
            kind = Kind(annotation, None, view)
        field = Field(exclude=self.chance.random() < 0.2, **aliases, **options)
        return Member(name, shown, kind._replace(annotation=Annotated[kind.annotation, field]), not is_default)

    def members(self, depth, is_camel=False, by_name=False):
        count = self.chance.randint(2, 3)
        return [self.member(depth, is_camel, by_name, is_required=index == 0) for index in range(count)]

    def object(self, depth, form=None):
        form = form or self.chance.choice(["model", "model", "dataclass", "pydantic dataclass", "TypedDict"])
        is_camel, is_open = self.chance.random() < 0.3, form == "model" and self.chance.random() < 0.3
        config = {"alias_generator": to_camel if is_camel else None, "populate_by_name": self.chance.random() < 0.3}
        members, name = self.members(depth, is_camel, config["populate_by_name"]), f"Type{next(self.numbers)}"
        hints = {each.name: each.kind.annotation for each in members}
        if form == "model":
            made = type(name, (Hooks,), {"__annotations__": hints}, **config, extra="allow" if is_open else "ignore")
        elif form == "TypedDict":
            made = pydantic.with_config(config)(TypedDict(name, hints))
        elif form == "dataclass":
            made = pydantic.with_config(config)(dataclasses.make_dataclass(name, hints.items(), kw_only=True))
        else:
            made = pydantic.dataclasses.dataclass(type(name, (), {"__annotations__": hints}), config=config)
        extra = {"more": 1} if is_open else {}

        def view(got):
            return view_of(members, got if form == "TypedDict" else vars(got)) | (got.model_extra if is_open else {})

        return Kind(made, sent_for(members) | extra, view)

    def function(self, got):
        """Return a function that adds what it gets to `got`, and arguments for it."""
        if self.chance.random() < 0.4:
            sole = self.object(2, "model")
            hints, sent, view = {"sole": sole.annotation}, sole.sent, lambda given: sole.view(given["sole"])
        else:
            members = self.members(2)
            hints, sent = {each.name: each.kind.annotation for each in members}, sent_for(members)
            view = lambda given: view_of(members, given)  # noqa: E731

        def act(**given):
            got.append(view(given))

        act.__annotations__ = hints
        act.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in hints])
        return act, sent


class Hooks(pydantic.BaseModel):
    _private: int = pydantic.PrivateAttr(default_factory=lambda: random.randrange(10**9))

    @pydantic.model_validator(mode="before")
    @classmethod
    def _copy(cls, given):
        return dict(given) if isinstance(given, dict) else given

    @pydantic.model_validator(mode="after")
    def _double(self):
        for name, value in vars(self).items():
            if type(value) is int:
                setattr(self, name, value * 2)
        return self

    @pydantic.model_serializer
    def _hide(self):
        return {}

    @pydantic.computed_field
    def computed(self) -> int:
        return self._private


def sent_for(members):
    return {each.shown: each.kind.sent for each in members if each.is_sent}


def view_of(members, got):
    return {each.shown: each.kind.view(got[each.name]) for each in members}


@pytest.mark.parametrize("seed", range(14))
def test_all_see_what_the_function_gets_when_another_gate_runs_the_approved_call(seed, tmp_path):
    got, seen_by_rules = [], []

    def new_gate():
        function, sent = Generator(seed).function(got)
        rules = [deny("act", lambda args, user: bool(seen_by_rules.append(args))), ask("act")]
        first = next(iter(sent))
        key = [] if tool(function).schema.may_be_null(first) or seed % 2 else [first]
        return Gate([tool(function, key=key)], rules, tmp_path / "ledger.db"), sent, key

    def send(**options):
        return gate.call_sync("act", sent, user="u", **options)

    gate, sent, key = new_gate()
    with gate:
        waiting = send()
        assert waiting.state == "waiting", waiting.reason
        assert send().repeats == waiting.id
        gate.approve_sync(waiting.id, by=User("lead", roles=["approver"]))
    gate, sent, key = new_gate()
    with gate:
        done = send()
        assert (done.id, done.state) == (waiting.id, "done"), done.reason
        assert got == [waiting.arguments] == [done.arguments] == seen_by_rules[:1] == seen_by_rules[-1:]
        assert send(run_id=None if key else waiting.run_id).repeats == waiting.id
    assert "CANARY" not in json.dumps(waiting.masked_arguments)
    assert waiting.masked_arguments == waiting.arguments or "CANARY" in json.dumps(sent)
