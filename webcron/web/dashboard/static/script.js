// Conveniences only: every page works without them.

for (const button of document.querySelectorAll("[data-copy]")) {
  button.hidden = false;
  button.onclick = async () => {
    const code = button.previousElementSibling;
    getSelection().selectAllChildren(code);
    // Browsers offer the clipboard on https only.
    await navigator.clipboard?.writeText(code.textContent);
    button.textContent = navigator.clipboard ? "Copied" : "Selected";
  };
}

async function fetchPage(options) {
  const response = await fetch(location.href, options);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

const running = document.querySelector("[data-watch]");
async function reloadWhenItEnds() {
  try {
    const still = (await fetchPage()).querySelector("[data-watch]");
    if (!still) return location.reload();
    running.replaceChildren(...still.childNodes);
  } catch {
    running.textContent = "The server does not answer, so this page may be out of date.";
  }
  setTimeout(reloadWhenItEnds, 2000);
}
if (running) setTimeout(reloadWhenItEnds, 1000);

const form = document.querySelector("[data-preview]");
let latest;
form?.querySelector("fieldset").addEventListener("input", () => {
  clearTimeout(latest);
  const mine = (latest = setTimeout(async () => {
    const page = await fetchPage({ method: "POST", body: new FormData(form) }).catch(() => null);
    const slots = page?.getElementById("preview")?.childNodes ?? ["The preview is not available."];
    if (mine === latest) document.getElementById("preview").replaceChildren(...slots);
  }, 300));
});
