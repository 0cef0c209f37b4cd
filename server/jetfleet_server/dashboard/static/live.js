// Keeps the parts marked data-live up to date. Every page works without it.
"use strict";

const FROM_SCRIPT = { "jetfleet-script": "1" };
const everyMs = 1000 * Number(document.body.dataset.refreshS);
const shown = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.innerHTML]));
const parse = (html) => new DOMParser().parseFromString(html, "text/html");
const clock = new Intl.DateTimeFormat([], {
  year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23", timeZoneName: "short",
});

function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    time.title = clock.format(new Date(time.dateTime));
    if (time.matches(".clock")) time.textContent = time.title;
  }
  root.dispatchEvent(new Event("placed", { bubbles: true }));
}

function isInUse(part) {
  const selection = getSelection();
  const busy = part.querySelector("details[open], :popover-open, :active, input:checked, [aria-busy]");
  return busy || (!selection.isCollapsed && part.contains(selection.anchorNode));
}

// Focus returns to the same link or button, and never to whichever has taken its place.
function replace(part, fresh) {
  const identity = (control) => `${control.getAttribute("href") ?? control.closest("form")?.action} ${control.textContent}`;
  const focused = part.contains(document.activeElement) && identity(document.activeElement);
  shown.set(part.id, fresh.innerHTML);
  part.replaceChildren(...fresh.childNodes);
  localise(part);
  [...part.querySelectorAll("a, button, summary")].find((control) => identity(control) === focused)?.focus({ preventScroll: true });
}

async function refresh() {
  const response = await fetch(location.href, { headers: FROM_SCRIPT, signal: AbortSignal.timeout(30000) });
  if (response.status === 204) return location.assign(response.headers.get("location"));
  if (response.status >= 400 && response.status < 500) return location.reload(); // to show why
  if (!response.ok) throw new Error(response.statusText);
  const page = parse(await response.text());
  if (page.body.dataset.layout !== document.body.dataset.layout) return location.reload();
  document.title = page.title;
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && fresh.innerHTML !== shown.get(part.id) && !isInUse(part)) replace(part, fresh);
  }
}

async function keepFresh() {
  const started = performance.now();
  if (!document.hidden) {
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(keepFresh, Math.min(60000, Math.max(everyMs, 10 * (performance.now() - started)))); // spare a busy server
}

document.addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
});

localise(document);
if (everyMs) setTimeout(keepFresh, everyMs);
