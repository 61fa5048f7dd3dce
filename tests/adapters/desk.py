"""The tools that the adapters' tests put under each framework."""

from typing import Annotated

from pydantic import Field

from callgate import User, allow, ask, deny, tool

LEAD = User("lead", roles=["lead", "approver"])
POLICY = [allow("*"), ask("pay", approvers="lead"), deny("wipe", when='!("admin" in user.roles)')]


class Desk:
    def __init__(self):
        self.effects = []
        self.tools = [self.stock, self.mail, self.reserve, self.pay, self.note, self.wipe]

    @tool(effect="read", name="shop.stock")
    def stock(self, item: str, config: int = 1) -> int:
        """Count an item. LangChain has a `config` of its own."""
        return len(item) * config

    @tool(effect="read")
    def mail(self) -> str:
        """Read the inbox."""
        return "Reserve order 9."

    @tool
    def reserve(self, order: Annotated[int, Field(ge=1)]) -> int:
        """Reserve an order."""
        self.effects.append(("reserve", order))
        return 1000 + order

    @tool
    def pay(self, order: int) -> int:
        """Pay for an order."""
        self.effects.append(("pay", order))
        return 2000 + order

    @tool
    def note(self, text: str) -> str:
        """Keep a note."""
        self.effects.append(("note", text))
        return f"Noted: {text}"

    @tool
    def wipe(self) -> None:
        """Delete everything."""
        self.effects.append(("wipe",))
