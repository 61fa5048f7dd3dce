// Tell the service the browser's time zone, and show the page again if it was written in another.
{
  const page = document.documentElement.dataset;
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const cookie = `callgate_browser_zone=${zone}`;
  const isTold = () => document.cookie.split("; ").includes(cookie);
  if (zone && !isTold() && (zone !== "UTC" || document.cookie.includes("callgate_browser_zone="))) {
    const secure = location.protocol === "https:" ? "; secure" : "";
    document.cookie = `${cookie}; path=${page.root}; max-age=31536000; samesite=lax${secure}`;
    if (isTold() && "followsBrowser" in page) location.reload();
  }
}

// After Back, a browser restores what was last typed into a form, above the rows of the search before it.
addEventListener("pageshow", (event) => {
  if (!event.persisted && performance.getEntriesByType("navigation")[0]?.type !== "back_forward") return;
  // The browser fills in the fields after this event.
  setTimeout(() => [...document.forms].filter((form) => form.method === "get").forEach((form) => form.reset()));
});
