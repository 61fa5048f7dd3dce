"""The page on which an operator pauses tools, and lets them run again."""

from starlette.responses import RedirectResponse, Response

from callgate.errors import ConfigError, Conflict, NotPermitted
from callgate.ledger import queries
from callgate.service.console.site import STATUS_OF, Route, Visit


async def show(visit: Visit, problem: str | None = None, status: int = 200) -> Response:
    _check_is_operator(visit)
    viewer, service = visit.viewer, visit.service
    pauses = await service.ledger.read(lambda tx: queries.pauses(tx, viewer.only_tenant))
    is_staff = service.apps.is_staff_anywhere(viewer.user)
    own = [
        each
        for each in pauses
        if each.everywhere == service.apps.is_staff_for(viewer.user, [each.tools])
        and (each.everywhere or each.tenant == viewer.tenant)
    ]
    return await visit.render(
        "pauses.html",
        status,
        pauses=pauses,
        own=own,
        is_staff=is_staff,
        tools=service.apps.tool_names,
        problem=problem,
        typed=visit.form if visit.form.get("do") == "pause" else {},
    )


async def change(visit: Visit) -> Response:
    _check_is_operator(visit)
    apps, by, form = visit.service.apps, visit.viewer.user, visit.form
    try:
        if form.get("do") == "unpause":
            await apps.unpause([form.get("tools", "")], by)
        elif form.get("do") == "pause" and (tools := form.get("tools", "").replace(",", " ").split()):
            await apps.pause(tools, by, form.get("reason"))
        else:
            raise ConfigError("Name a tool to pause, or a pattern such as refund_*.")
    except (ConfigError, Conflict, NotPermitted) as error:
        return await show(visit, str(error), STATUS_OF[type(error)])
    return RedirectResponse(visit.url("/pauses"), 303)


def _check_is_operator(visit: Visit) -> None:
    if not visit.viewer.may_pause:
        raise NotPermitted(
            "Pausing tools needs the role approver, or a role that the policy names as approvers or staff."
        )


ROUTES = (Route("GET", "/pauses", "approve", show), Route("POST", "/pauses", "approve", change))
