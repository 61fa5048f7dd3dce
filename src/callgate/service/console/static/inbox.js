// The inbox, a call's page and the lists of outcomes. The server words what has happened; this only puts it in place.
// New calls go last and answered ones stay, so that no button comes to lie under a click that was meant for another.
{
  const cards = byId("cards");
  const MAX_FOLLOWED = 150; // As in following.py.
  const SETTLING_MILLISECONDS = 700;
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const part = (card, name) => card.querySelector(`[data-part="${name}"]`);
  const followed = () => all(".card[data-may-move]", cards);

  // Cards that follow their calls

  function updateCards(page) {
    keepingPlace(() => {
      for (const fresh of all(".card", page)) {
        const old = byId(fresh.id);
        if (!old && followed().length < MAX_FOLLOWED) addCard(fresh);
        else if (old?.matches(".sending")) cards.dataset.version = ""; // Ask again, in case no reply comes.
        else if (old && old.dataset.version !== fresh.dataset.version) replaceCard(old, fresh);
      }
      for (const id of page.getElementById("cards").dataset.outOfSight.split(" ")) loseSightOf(byId(id));
      for (const id of ["me", "total", "matching", "nothing", "pages"]) {
        const [old, fresh] = [byId(id), page.getElementById(id)];
        if (old && fresh && !old.isEqualNode(fresh)) old.replaceWith(fresh);
      }
    });
    // Signing in again, in another tab, changes the token.
    const token = page.querySelector("[name=csrf]")?.value;
    if (token) for (const input of all("[name=csrf]")) input.value = token;
    return Boolean(byId("nothing")) || followed().length > 0;
  }

  function addCard(card) {
    byId("nothing")?.before(card);
    card.classList.add("fresh");
  }

  function replaceCard(old, fresh) {
    if (Number(fresh.dataset.drawn) < Number(old.dataset.drawn)) return; // A slow reply must not undo a newer one.
    const focused = old.contains(document.activeElement) && document.activeElement;
    const isSameQuestion = old.dataset.question === fresh.dataset.question;
    for (const unsent of all(".unsent", fresh)) unsent.remove();
    for (const field of all("textarea", old)) keepText(field, fresh);
    for (const details of all("details[open]", old)) part(fresh, details.dataset.part)?.setAttribute("open", "");
    if (isSameQuestion && part(old, "choice")?.checked) part(fresh, "choice")?.setAttribute("checked", "");
    if (old.matches(".answered") && isSameQuestion) fresh.classList.add("answered");
    const problem = old.querySelector(".problem[data-refused]");
    if (problem) fresh.querySelector(".problem").replaceWith(problem);
    fresh.style.minHeight = `${old.offsetHeight}px`;
    old.replaceWith(fresh);
    if (!isSameQuestion) pauseButtons(fresh);
    if (focused) {
      const twin = (isSameQuestion || !focused.matches("button")) && part(fresh, focused.dataset.part);
      (twin || (focused !== old && part(fresh, "outcome")) || fresh).focus({ preventScroll: true });
    }
  }

  // What was typed stays in sight, unless it has been recorded.
  function keepText(field, card) {
    const [name, text] = [field.dataset.part, field.value.trim()];
    const isRecordedIn = (detail) => `\n${detail.textContent}\n`.includes(`\n${text}\n`);
    if (!text || all(".history .own .detail", card).some(isRecordedIn)) return;
    const twin = !field.readOnly && part(card, name);
    if (twin) return twin.replaceWith(field);
    const label = field.closest("label");
    const caption = Object.assign(document.createElement("b"), { textContent: "Not recorded:" });
    label.firstElementChild.replaceChildren(caption, ` the ${name} that you had written`);
    label.classList.add("unsent");
    field.readOnly = true;
    card.querySelector("footer").append(label);
  }

  function loseSightOf(card) {
    if (!card) return;
    delete card.dataset.mayMove;
    delete card.dataset.open;
    for (const element of all(".state, .outcome, .buttons, .choice", card)) element.remove();
    say(card, "This call is no longer put to you, so you can't see what becomes of it.");
  }

  // Holds the card in use where it is on the screen, and keeps any buttons that did move from being pressed at once.
  function keepingPlace(change) {
    const top = (element) => element?.getBoundingClientRect().top;
    const buttonsOf = (card) => card.querySelector(".buttons");
    const before = new Map(all(".card", cards).map((card) => [card.id, top(buttonsOf(card))]));
    const isOnScreen = (card) => card.getBoundingClientRect().bottom > 0 && top(card) < innerHeight;
    const anchor = [".card:hover", ".card:focus-within", ".card"].flatMap((kind) => all(kind, cards)).find(isOnScreen);
    const anchorTop = top(anchor);
    change();
    if (anchor) scrollBy(0, (top(byId(anchor.id)) ?? anchorTop) - anchorTop);
    for (const card of all(".card", cards)) {
      if (buttonsOf(card) && !(Math.abs(top(buttonsOf(card)) - before.get(card.id)) < 2)) pauseButtons(card);
    }
    updateControls();
  }

  function pauseButtons(card) {
    const buttons = all("button:not(:focus)", card);
    for (const button of buttons) button.disabled = true;
    setTimeout(() => buttons.forEach((button) => (button.disabled = card.matches(".sending"))), SETTLING_MILLISECONDS);
  }

  // Answers

  function say(card, message) {
    const problem = card.querySelector(".problem");
    problem.textContent = message;
    problem.hidden = !message;
    delete problem.dataset.refused;
  }

  function showSending(within, button, isSending) {
    within.classList.toggle("sending", isSending);
    within.ariaBusy = String(isSending);
    for (const each of all("button:not([hidden])", within)) each.disabled = isSending;
    within.querySelector(".progress")?.remove();
    if (!isSending) return;
    const progress = Object.assign(document.createElement("span"), { className: "progress", role: "status", tabIndex: -1 });
    progress.textContent = `Sending “${button.textContent}”…`;
    button.parentElement.prepend(progress);
    progress.focus({ preventScroll: true });
  }

  async function send(event) {
    event.preventDefault();
    const [form, card, button] = [event.target, event.target.closest(".card"), event.submitter];
    const body = new URLSearchParams(new FormData(form, button));
    card.style.minHeight = `${card.offsetHeight}px`;
    showSending(card, button, true);
    let [fresh, isTaken] = [null, false];
    let problem = "No reply came, so your answer may or may not be recorded. This card will say, and sending it again is safe.";
    try {
      const options = { method: "POST", headers: fromScript, body, signal: AbortSignal.timeout(60000) };
      const response = await fetch(form.action, options);
      isTaken = response.ok;
      if (response.headers.get("content-type").includes("json")) problem = (await response.json()).message ?? problem;
      else fresh = parsePage(await response.text()).getElementById(card.id);
    } catch {
      // The problem above is shown.
    }
    const hadFocus = card.contains(document.activeElement);
    keepingPlace(() => {
      showSending(card, button, false);
      say(card, fresh ? "" : problem);
      if (!fresh) return;
      if (isTaken) for (const field of all("textarea", form)) field.value = "";
      if (!isTaken) fresh.querySelector(".problem").dataset.refused = "";
      fresh.classList.toggle("answered", isTaken);
      replaceCard(card, fresh);
    });
    const now = byId(card.id);
    if (hadFocus) (now.querySelector(".problem:not([hidden])") ?? part(now, "outcome") ?? now).focus({ preventScroll: true });
  }

  // Choosing, clearing and keys

  const answered = () => all(".card.answered, .card:not([data-open])", cards);

  function updateControls() {
    if (!byId("several")) return;
    const count = all("[form=several]:checked").length;
    byId("several").hidden = !count;
    byId("chosen").textContent = `${count} chosen`;
    byId("clear").hidden = !answered().length;
  }

  function step(by) {
    const list = byId("neighbours") ? [] : all(".card");
    const current = list.indexOf(document.activeElement.closest(".card"));
    const isInView = (card) => card.getBoundingClientRect().bottom > 0;
    const next = current < 0 ? list.find(isInView) : list[current + by];
    if (!next) return document.querySelector(`a[rel=${by > 0 ? "next" : "prev"}]`)?.click();
    next.focus({ preventScroll: true });
    next.scrollIntoView();
  }

  // No key answers a call.
  function pressKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("textarea, select, input:not([type=checkbox])")) return;
    const action = {
      j: () => step(1),
      k: () => step(-1),
      x: () => document.activeElement.closest(".card")?.querySelector(".choice input")?.click(),
      "/": () => byId("words")?.focus(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  function countDown() {
    for (const element of all("[data-left]")) {
      // Counted from the server's figure, so a wrong clock here doesn't matter.
      element.expires ??= Date.now() + element.dataset.left * 1000;
      const seconds = Math.max(0, Math.floor((element.expires - Date.now()) / 1000));
      const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(seconds / unit));
      let text = minutes ? `${minutes} min` : `${seconds} s`;
      if (hours) text = days > 1 ? `${days} d ${hours % 24} h` : `${hours} h ${minutes % 60} min`;
      element.textContent = `${text} left`;
      element.classList.toggle("soon", minutes < 10);
    }
  }

  // Lists of outcomes

  const openOutcomes = () => all("#outcomes [data-may-move]");

  function updateOutcomes(page) {
    for (const old of openOutcomes()) {
      const fresh = all(".standing", page).find((each) => each.dataset.call === old.dataset.call);
      if (fresh && fresh.dataset.version !== old.dataset.version) old.replaceWith(fresh.cloneNode(true));
    }
    return openOutcomes().length > 0;
  }

  if (cards || document.querySelector(".card")) {
    for (const hint of all(".keys")) hint.hidden = false;
    document.addEventListener("keydown", pressKey);
    countDown();
    setInterval(countDown, 1000);
  }
  if (cards) {
    cards.addEventListener("submit", send);
    cards.addEventListener("change", updateControls);
    keepFresh("cards", updateCards, 2000, () => ({
      address: cards.dataset.source,
      headers: { "X-Console-Cards": followed().map((card) => `${card.id}:${card.dataset.version}`).join(" ") },
    }));
  }
  if (byId("several")) {
    updateControls();
    byId("choose-all").hidden = false;
    byId("choose-all").addEventListener("click", () => {
      for (const box of all("[form=several]")) box.checked = true;
      updateControls();
    });
    byId("clear").addEventListener("click", () => {
      for (const card of answered()) card.remove();
      for (const card of all(".card")) card.style.minHeight = "";
      updateControls();
      cards.querySelector(".card")?.focus({ preventScroll: true });
    });
  }
  for (const form of all("form[data-sends]")) {
    // After this event, since a disabled button's value would not be sent.
    form.addEventListener("submit", ({ submitter }) => submitter.hidden || setTimeout(showSending, 0, form, submitter, true));
    addEventListener("pageshow", () => showSending(form, null, false));
  }
  if (openOutcomes().length) {
    const query = () => new URLSearchParams(openOutcomes().map((each) => ["call", each.dataset.call]));
    keepFresh("outcomes", updateOutcomes, 2000, () => ({ address: `${byId("outcomes").dataset.source}?${query()}` }));
  }
}
