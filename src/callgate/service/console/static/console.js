// What the pages' scripts share. Every page also works without them.
"use strict";

const byId = (id) => document.getElementById(id);
const fromScript = { "X-Requested-With": "console" };
const parsePage = (text) => new DOMParser().parseFromString(text, "text/html");

// Fetches the page again and again, and passes it to `apply` when the version of the element `id` has changed.
// It stops when `apply` returns false. `request` may give another `address` to ask, and more `headers`.
async function keepFresh(id, apply, milliseconds, request = () => ({})) {
  for (let goOn = true; goOn; ) {
    await new Promise((wake) => setTimeout(wake, document.hidden ? 15000 : milliseconds));
    let problem = "";
    try {
      const { address = location.href, headers: more } = request();
      const headers = { ...fromScript, ...more, "X-Console-Version": byId(id).dataset.version };
      const response = await fetch(address, { headers, signal: AbortSignal.timeout(30000) });
      if (response.status === 200) {
        const page = parsePage(await response.text());
        byId(id).dataset.version = page.getElementById(id).dataset.version;
        document.title = page.title || document.title;
        goOn = apply(page);
      } else if (response.status !== 204) {
        problem = response.status === 401 ? "You are signed out." : `The service answers ${response.status}.`;
      }
    } catch {
      problem = "The service can't be reached.";
    }
    byId("offline").textContent = problem && `${problem} This page may be out of date.`;
    byId("offline").hidden = !problem;
  }
}
