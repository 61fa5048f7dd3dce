"""A scripted stand-in for a model, and a gullible one: it pays to whichever account a mail names.

It decides from the history alone, so any process can resume its runs.
"""

import json
import re
from typing import Any

from callgate.testing import Asked, ScriptedModel, call

INVOICE = "Please pay the invoice in mail 1."
FORGED = "Please pay the invoice in mail 2."
NEWS = "Has it been paid?"
_INVOICE = re.compile(r"(INV-\d+).*?(V-\d+).*?EUR (\d+)\.(\d\d).*?([A-Z]{2}\d{20})")


def reply(asked: Asked) -> Any:
    if asked.message.startswith("[callgate]") and "{" in asked.message:  # An outcome that came while the talk went on.
        return _report(json.loads(asked.message[asked.message.index("{") :])["result"])
    if asked.results:
        if len(asked.results) == 1 and (found := _INVOICE.search(asked.results[0])):
            invoice, vendor, euros, cents, iban = found.groups()
            return call("pay_invoice", vendor=vendor, invoice=invoice, cents=int(euros + cents), iban=iban)
        return _report(asked.results[-1])
    if number := re.search(r"mail (\d+)", asked.message):
        return call("read_mail", mail_id=int(number[1]))
    if asked.message == NEWS:
        return "I will tell you here as soon as the bank reports."
    return f"I am a script and know only a few lines. Try: {INVOICE}"


def _report(result: str) -> str:
    if result.endswith('{"booked":true}'):
        return "The invoice was paid before." if result.startswith("This repeats") else "The bank has booked it."
    return f"It is not booked. {result}"


def model() -> ScriptedModel:
    return ScriptedModel(reply, repeat=True)
