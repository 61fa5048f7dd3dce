"""An accounts-payable desk, for the tests of approvals."""

from callgate import Context, User, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import audit

ANN, BOB, CY = (User(name, ["finance"]) for name in ("ann", "bob", "cy"))
LEGAL = User("lee", ["legal"])


class Payments:
    def __init__(self, **options):
        self.vendors = {name: {"name": name.title(), "iban": f"DE{name}1", "open": 3} for name in ("acme", "bolt")}
        self.paid = []

        def pay(ctx: Context, vendor: str, cents: int, memo: str = "") -> int:
            """Pay an invoice."""
            self.paid.append((vendor, cents, ctx.facts["iban"]))
            return cents

        def file(number: int) -> int:
            """File a receipt."""
            self.paid.append(("filed", number))
            return number

        self.pay = tool(pay, **{"facts": lambda arguments, ctx: dict(self.vendors[arguments["vendor"]]), **options})
        self.tools = [self.pay, tool(file)]


def pay(gate, cents=900, user="u", **options):
    return gate.call_sync("pay", {"vendor": "acme", "cents": cents}, user=user, **options)


def events(gate, **matching):
    return list(audit.events(runtime_of(gate).ledger, audit.Filter(**matching)))
