"""The page on which a reader chooses a time zone, in place of their browser's."""

from starlette.responses import RedirectResponse, Response

from callgate.errors import ConfigError
from callgate.service.console import zones
from callgate.service.console.site import Route, Visit, own_page

_YEAR = 365 * 86400


async def form(visit: Visit) -> Response:
    chosen, wanted = zones.chosen(visit.request), own_page(visit.request.query_params.get("next", ""))
    return await visit.render("time_zone.html", names=sorted(zones.names()), chosen=str(chosen), next=wanted)


async def choose(visit: Visit) -> Response:
    name = visit.form.get("zone", "")
    if name and name not in zones.names():
        raise ConfigError(f"There is no time zone {name!r:.80}. Choose one from the list, such as Asia/Seoul.")
    response = RedirectResponse(visit.url(own_page(visit.form.get("next", ""))), 303)
    visit.set_cookie(response, zones.CHOSEN_COOKIE, name, seconds=_YEAR if name else 0)
    return response


ROUTES = (Route("GET", "/time-zone", "any", form), Route("POST", "/time-zone", "any", choose))
