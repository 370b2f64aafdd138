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

// A double click sends a form once. Its second click can come after the next page has loaded,
// where another run's button may be in the same place.
document.addEventListener("click", (event) => {
  const button = event.target.closest("form[method=post] button");
  if (!button) return;
  const last = JSON.parse(sessionStorage.webcronClick ?? "{}");
  const isSamePlace = event.detail && Math.hypot(event.clientX - last.x, event.clientY - last.y) < 5;
  const isRepeat = isSamePlace && button.closest("#queue, .flash") && Date.now() - last.at < 700;
  // A run that has left this page of the queue may still be waiting. The server checks its state.
  const isGone = button.closest(".gone") && !button.closest("#runs");
  if (event.detail > 1 || isRepeat || isGone) return event.preventDefault();
  sessionStorage.webcronClick = JSON.stringify({ x: event.clientX, y: event.clientY, at: Date.now() });
});
document.addEventListener("submit", (event) => {
  if (event.target.dataset.answer) return;
  if (event.timeStamp - event.target.dataset.sentAt < 1500) event.preventDefault();
  else event.target.dataset.sentAt = event.timeStamp;
});

async function fetchPage(options, url = location.href) {
  const response = await fetch(url, { ...options, headers: { "X-Webcron-Refresh": "1" } });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return { page, redirected: response.redirected && response.url };
}

const editedForms = new Set();
document.addEventListener("input", ({ target }) => target.form && editedForms.add(target.form));

// These forms get their answer in place, so that a password stays in its field and in no page.
document.addEventListener("submit", async (event) => {
  const answer = document.getElementById(event.target.dataset.answer);
  if (!answer) return;
  event.preventDefault();
  if (answer.ariaBusy === "true") return;
  Object.assign(answer, { textContent: "Please wait…", className: "quiet", ariaBusy: "true" });
  const body = new FormData(event.target, event.submitter);
  // The pressed button keeps the focus, which a disabled one would lose.
  const others = [...event.target.querySelectorAll("button")].filter((one) => one !== event.submitter);
  for (const button of others) button.disabled = true;
  const reply = await fetchPage({ method: "POST", body }, event.target.action).catch(() => null);
  for (const button of others) button.disabled = false;
  if (reply?.redirected) {
    const hasUnsavedText = [...editedForms].some((other) => other !== event.target && !other.dataset.answer);
    if (!hasUnsavedText || new URL(reply.redirected).pathname !== location.pathname) return location.assign(reply.redirected);
    return Object.assign(answer, { textContent: "Saved. Your other changes on this page are not saved yet.", ariaBusy: "false" });
  }
  const fresh = reply?.page.getElementById(answer.id) ?? reply?.page.querySelector("main section p");
  answer.textContent = fresh?.textContent ?? "The server did not answer.";
  Object.assign(answer, { className: fresh?.id ? fresh.className : "error", ariaBusy: "false" });
  answer.scrollIntoView({ block: "nearest" });
});

// Back and Reload fetch the page, and never send a form again.
if (document.body.dataset.method === "POST") history.replaceState(null, "", location.href);

// Back brings typed text back together with the version that it was typed on. Left to the browser,
// old text would meet a new version, and Save would erase what changed meanwhile.
const typed = document.querySelector("[data-typed]");
if (typed) {
  const fields = [...typed.elements].filter((one) => one.matches("input, textarea, select") && one.type !== "file" && one.name !== "csrf_token");
  const remember = () => history.replaceState(fields.map((one) => [one.name, one.value, one.checked]), "");
  const saved = history.state;
  const isBack = performance.getEntriesByType("navigation")[0]?.type === "back_forward";
  if (isBack && saved?.length === fields.length && fields.every((one, n) => one.name === saved[n][0])) {
    fields.forEach((one, n) => Object.assign(one, { value: saved[n][1], checked: saved[n][2] }));
  }
  typed.addEventListener("change", remember);
  typed.addEventListener("submit", remember);
  if (document.body.dataset.method === "POST") remember();
}

for (const control of document.querySelectorAll("[data-replaces]")) {
  const box = document.getElementById(control.dataset.replaces);
  const isTyped = () => box.value.trim() && (box.value !== box.defaultValue || document.body.dataset.method === "POST");
  const agrees = () => !isTyped() || confirm("This replaces the text that you have typed. Go on?");
  control.removeAttribute("target");
  if (control.type === "file") control.addEventListener("change", () => ((agrees() ? box : control).value = ""));
  else control.addEventListener("click", (event) => agrees() || event.preventDefault());
}

const form = document.querySelector("[data-preview]");
// After Save and Back, a field that is set to its first value again is a change too.
form?.addEventListener("input", ({ target }) => {
  const { edited } = form.elements;
  edited.value = [...new Set([...edited.value.split(" "), target.name])].join(" ");
  if (target.getAttribute("aria-invalid")) {
    // The error was about the text that is now being replaced.
    const help = document.getElementById(target.getAttribute("aria-describedby"));
    Object.assign(help, { textContent: help.dataset.help, className: "quiet" });
    target.removeAttribute("aria-invalid");
  }
});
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
