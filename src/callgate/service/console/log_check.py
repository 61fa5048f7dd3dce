"""The page that checks whether the audit log is intact."""

from starlette.responses import Response

from callgate.errors import ConfigError
from callgate.ledger.verification import Report
from callgate.service import verifying
from callgate.service.console.site import Route, Visit


async def check(visit: Visit) -> Response:
    # The place to go on from holds the counts so far, so only our own form may give it, and never a link.
    seal, after = visit.form.get("seal", "").strip() or None, visit.form.get("after")
    report: Report | None = None
    try:
        report, refusal = await verifying.check(visit.service.ledger, visit.viewer.only_tenant, seal, after), None
    except ConfigError as error:
        refusal = str(error)
    place = report and verifying.place_of(report)
    return await visit.render(
        "log_check.html", 400 if refusal else 200, report=report, refusal=refusal, seal=seal, after=place
    )


ROUTES = (Route("GET", "/audit/verify", "audit", check), Route("POST", "/audit/verify", "audit", check))
