// Keeps the parts marked data-live up to date. Every page works without it.
"use strict";

const everyMs = 1000 * Number(document.body.dataset.refreshS);
const shown = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.innerHTML]));

function localise(root) {
  for (const time of root.querySelectorAll("time.clock")) {
    time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "medium", hour12: false });
  }
}

function isInUse(part) {
  const selection = getSelection();
  return part.querySelector("details[open], :active") || (!selection.isCollapsed && part.contains(selection.anchorNode));
}

// Focus returns to the same link or button, and never to whichever has taken its place.
function replace(part, fresh) {
  const identity = (control) => `${control.tagName} ${control.getAttribute("href") ?? control.closest("form")?.action}`;
  const focused = part.contains(document.activeElement) && identity(document.activeElement);
  shown.set(part.id, fresh.innerHTML);
  part.replaceChildren(...fresh.childNodes);
  localise(part);
  [...part.querySelectorAll("a, button, summary")].find((control) => identity(control) === focused)?.focus({ preventScroll: true });
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
  if (response.redirected) return location.assign(response.url);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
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
  } else if (event.key === "Escape") {
    for (const open of document.querySelectorAll("details[open]")) open.open = false;
  }
});

localise(document);
if (everyMs) setTimeout(keepFresh, everyMs);
