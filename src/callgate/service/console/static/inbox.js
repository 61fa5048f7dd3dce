// In the inbox nothing that is on the screen ever moves by itself: new calls go last, and answered ones stay put.

const inbox = byId("inbox");

function updateInbox(page) {
  const fresh = new Map([...page.querySelectorAll(".card")].map((card) => [card.dataset.key, card]));
  for (const card of inbox.querySelectorAll(".card:not(.settled)")) {
    if (!fresh.delete(card.dataset.key) && !card.dataset.sending) settle(card, "This call is no longer waiting here.");
  }
  for (const card of inbox.querySelectorAll(".settled[data-answered]")) fresh.delete(card.dataset.key);
  for (const card of fresh.values()) {
    byId(card.id)?.removeAttribute("id");
    inbox.lastElementChild.before(card);
    // It may appear where a click was already on its way.
    setDisabled(card, true);
    setTimeout(() => setDisabled(card, card.matches(".settled")), 700);
    card.classList.add("fresh");
  }
  // Signing in again, in another tab, changes the token and maybe the name.
  const token = page.querySelector("[name=csrf]")?.value;
  if (token) for (const input of document.querySelectorAll("[name=csrf]")) input.value = token;
  byId("me").replaceWith(page.getElementById("me"));
  byId("total").textContent = page.getElementById("total").textContent;
  byId("pages").replaceWith(page.getElementById("pages"));
  return true;
}

function setDisabled(card, disabled) {
  for (const button of card.querySelectorAll("button")) button.disabled = disabled;
}

function say(card, message, tone) {
  const outcome = card.querySelector(".outcome");
  outcome.textContent = message;
  outcome.className = `outcome ${tone}`;
}

function settle(card, message, state = "closed") {
  const tone = { approved: "done", done: "done", rejected: "refused", failed: "failed" }[state] ?? "not-run";
  const hadFocus = document.activeElement.matches("button") && card.contains(document.activeElement);
  card.classList.add("settled");
  card.querySelector(".badge").className = `badge ${tone}`;
  card.querySelector(".badge").textContent = state;
  setDisabled(card, true);
  say(card, message, tone);
  if (hadFocus) card.querySelector(".outcome").focus({ preventScroll: true });
  byId("clear").hidden = false;
}

async function send(event) {
  event.preventDefault();
  const [form, card] = [event.target, event.target.closest(".card")];
  if (card.dataset.sending) return;
  card.dataset.sending = "now";
  try {
    const body = new URLSearchParams(new FormData(form, event.submitter));
    const response = await fetch(form.action, { method: "POST", headers: fromScript, body });
    const { message, detail, state } = await response.json();
    if (response.ok) {
      card.dataset.answered = state;
      settle(card, message, state);
    } else if (response.status === 409) {
      settle(card, "Too late: someone else answered, or it expired.");
    } else {
      say(card, message ?? detail, "failed");
    }
  } catch {
    say(card, "No reply from the service. Trying again is safe.", "failed");
  }
  delete card.dataset.sending;
}

function countDown() {
  for (const element of inbox.querySelectorAll("[data-left]")) {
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

if (inbox) {
  inbox.addEventListener("submit", send);
  byId("clear").addEventListener("click", () => {
    for (const card of inbox.querySelectorAll(".settled")) card.remove();
    byId("clear").hidden = true;
    inbox.querySelector("a")?.focus({ preventScroll: true });
  });
  countDown();
  setInterval(countDown, 1000);
  keepFresh("inbox", updateInbox, 2000);
}
