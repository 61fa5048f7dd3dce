// What the pages' scripts share. Every page also works without them.
"use strict";

const byId = (id) => document.getElementById(id);
const fromScript = { "X-Requested-With": "console" };

async function keepFresh(id, apply, milliseconds) {
  let version = byId(id).dataset.version;
  for (let goOn = true; goOn; ) {
    await new Promise((wake) => setTimeout(wake, document.hidden ? 15000 : milliseconds));
    let problem = "";
    try {
      const headers = { ...fromScript, "X-Console-Version": version };
      const response = await fetch(location.href, { headers, signal: AbortSignal.timeout(30000) });
      if (response.status === 200) {
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        version = page.getElementById(id).dataset.version;
        document.title = page.title;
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
