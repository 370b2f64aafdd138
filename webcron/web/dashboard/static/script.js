// Conveniences only: every page works without them.

function showCopyButtons() {
  for (const button of document.querySelectorAll("[data-copy]")) button.hidden = false;
}
showCopyButtons();
document.addEventListener("click", async ({ target: button }) => {
  if (!button.matches("[data-copy]")) return;
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  // Browsers offer the clipboard on https only.
  await navigator.clipboard?.writeText(code.textContent);
  button.textContent = navigator.clipboard ? "Copied" : "Selected";
});

// A double click sends a form once. The server copes with twice, but shows only the second answer.
document.addEventListener("submit", (event) => {
  if (event.timeStamp - event.target.dataset.sentAt < 1500) event.preventDefault();
  else event.target.dataset.sentAt = event.timeStamp;
});

async function fetchPage(options) {
  const response = await fetch(location.href, { ...options, headers: { "X-Webcron-Refresh": "1" } });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return { page, loggedOut: response.redirected };
}

const lastSeen = new Map();
const versionOf = (part) => part.dataset.version ?? part.innerHTML;

function update(part, fresh) {
  part.dataset.refresh = fresh.dataset.refresh;
  const selection = getSelection();
  const isSelecting = !selection.isCollapsed && part.contains(selection.anchorNode);
  if (isSelecting || lastSeen.get(part.id) === versionOf(fresh)) return;
  lastSeen.set(part.id, versionOf(fresh));
  // What the person has opened, scrolled or focused stays that way.
  for (const details of part.querySelectorAll("details[id]")) {
    fresh.ownerDocument.getElementById(details.id)?.toggleAttribute("open", details.open);
  }
  const focusable = () => [...part.querySelectorAll("a, button, summary, [tabindex]")];
  const focused = focusable().includes(document.activeElement) ? document.activeElement : null;
  const place = focusable().indexOf(focused);
  const scrolled = part.querySelector(".output")?.scrollTop;
  part.replaceChildren(...fresh.childNodes);
  if (scrolled) part.querySelector(".output")?.scrollTo(0, scrolled);
  const same = (one) => one?.textContent === focused.textContent || one?.matches(".output");
  if (focused) [focusable()[place], ...focusable()].find(same)?.focus({ preventScroll: true });
  showCopyButtons();
}

async function refresh() {
  const notice = document.getElementById("stale");
  try {
    // A hidden tab asks nothing, so that a database can sleep.
    if (!document.hidden) {
      const { page, loggedOut } = await fetchPage();
      if (loggedOut) return location.reload();
      for (const part of parts) update(part, page.getElementById(part.id));
      document.title = page.title;
      notice.hidden = true;
    }
  } catch {
    notice.textContent = "This page could not be refreshed, so it may be out of date. Reload it.";
    notice.hidden = false;
  }
  setTimeout(refresh, 1000 * parts[0].dataset.refresh);
}

const parts = [...document.querySelectorAll("[data-refresh]")];
for (const part of parts) lastSeen.set(part.id, versionOf(part));
if (parts.length) setTimeout(refresh, 1000 * parts[0].dataset.refresh);

const form = document.querySelector("[data-preview]");
let latest;
form?.querySelector("fieldset").addEventListener("input", () => {
  clearTimeout(latest);
  const mine = (latest = setTimeout(async () => {
    const reply = await fetchPage({ method: "POST", body: new FormData(form) }).catch(() => null);
    const slots = reply?.page.getElementById("preview")?.childNodes ?? ["The preview is not available."];
    if (mine === latest) document.getElementById("preview").replaceChildren(...slots);
  }, 300));
});

// Select the line of the first mistake in the tasks file.
const line = Number(document.querySelector("[data-line]")?.dataset.line);
if (line) {
  const box = document.getElementById("text");
  const lines = box.value.split("\n");
  const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
  box.focus({ preventScroll: true });
  box.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
  box.scrollTop = (box.scrollHeight * (line - 4)) / lines.length;
}
