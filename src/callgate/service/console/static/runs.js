// Keeps a run's page up to date.

function updateRun(page) {
  const [old, fresh] = [byId("run"), page.getElementById("run")];
  const focused = document.activeElement.id;
  for (const details of old.querySelectorAll("details[open]")) {
    page.getElementById(details.id)?.setAttribute("open", "");
  }
  old.replaceWith(fresh);
  byId(focused)?.focus({ preventScroll: true });
  return "live" in fresh.dataset;
}

if (byId("run")?.hasAttribute("data-live")) keepFresh("run", updateRun, 1000);

// After Back, a browser may restore what was typed later, above the rows of the earlier search.
addEventListener("pageshow", (event) => event.persisted && byId("run-search")?.reset());
