// Keeps the parts with data-refresh current. It changes them node by node, and never moves or
// replaces what the person is reading or pointing at.

const KEPT = "li[id], tr[id], details[id], form, a, .output"; // These stay while they are in use.
const main = document.querySelector("main");
let touched = null;
addEventListener("touchstart", ({ target }) => (touched = { target, at: Date.now() }), { passive: true });

function inUse() {
  const selection = getSelection();
  return [
    touched && Date.now() - touched.at < 10000 ? touched.target : null,
    matchMedia("(hover: hover)").matches ? [...main.querySelectorAll(":hover")].pop() : null,
    selection.isCollapsed ? null : selection.anchorNode?.parentElement,
    document.activeElement,
    ...[...main.querySelectorAll(".output")].filter((box) => box.scrollTop),
  ].filter((element) => element && main.contains(element));
}

// A button never turns into another: each form is known by its action.
const keyOf = (node) =>
  [node.nodeName, node.getAttribute?.("id"), node.getAttribute?.("action"), node.getAttribute?.("href")].join();

function updateChildren(old, fresh, used) {
  const isUsed = (node) => used.some((element) => node.contains(element));
  const spare = new Map();
  for (const node of old.childNodes) spare.set(keyOf(node), [...(spare.get(keyOf(node)) ?? []), node]);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) {
    if (node.matches?.(KEPT) && isUsed(node)) node.classList.add("gone");
    else node.remove();
  }
  const keepsOrder = [...old.childNodes].some(isUsed);
  let previous = null;
  for (const [present, node] of pairs) {
    const place = previous ? previous.nextSibling : old.firstChild;
    if (present) update(present, node, used);
    if (!present || (!keepsOrder && present !== place)) old.insertBefore(present ?? node, place);
    previous = present ?? node;
  }
}

function update(old, fresh, used) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.matches("[data-copy]")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  const isRead = old.scrollTop || (!getSelection().isCollapsed && old.contains(getSelection().anchorNode));
  if (old.matches(".output") && isRead) extendOutput(old, fresh.textContent);
  else updateChildren(old, fresh, used);
}

// The server sends only the end of the output, so what is being read would drop off its top.
function extendOutput(box, tail) {
  const text = box.querySelector("pre").firstChild;
  const whole = tail.slice(tail.indexOf("\n") + 1); // Its first line may be cut.
  let start = text.data.indexOf(whole.slice(0, 40), Math.max(0, text.length - tail.length - 200));
  while (start >= 0 && !whole.startsWith(text.data.slice(start))) {
    start = start < text.length ? text.data.indexOf(whole.slice(0, 40), start + 1) : -1;
  }
  const added = start >= 0 ? whole.slice(text.length - start) : tail.startsWith(text.data) ? tail.slice(text.length) : `\n…\n${whole}`;
  if (!added || text.data.endsWith(whole) || text.length > 1e6) return;
  const fromTop = box.scrollHeight + box.scrollTop;
  text.appendData(added);
  box.scrollTop = fromTop - box.scrollHeight;
}

// Runs `change`, and then scrolls so that the element in use is where it was.
function holdingStill(used, change) {
  const tops = used.map((element) => element.getBoundingClientRect().top);
  if (!used.length) main.style.paddingTop = document.body.style.minHeight = "";
  change();
  const index = used.findIndex((element) => element.isConnected);
  if (index < 0) return;
  const shift = used[index].getBoundingClientRect().top - tops[index];
  const padding = parseFloat(main.style.paddingTop) || 0;
  if (Math.abs(shift) < 1) return;
  const fromPadding = shift > 0 ? Math.min(shift, padding) : Math.min(0, scrollY + shift);
  const target = scrollY + shift - fromPadding;
  main.style.paddingTop = `${padding - fromPadding}px`;
  document.body.style.minHeight = `${target + innerHeight}px`;
  scrollTo(scrollX, target);
}

async function refresh() {
  const notice = document.getElementById("stale");
  try {
    // A hidden tab asks nothing, so that a database can sleep.
    if (!document.hidden) {
      const { page, redirected } = await fetchPage({}, parts[0].dataset.url);
      if (redirected) return location.reload();
      const used = inUse();
      holdingStill(used, () => {
        for (const part of parts) update(part, page.getElementById(part.id), used);
        notice.hidden = true;
        showCopyButtons();
      });
      document.title = page.title;
    }
  } catch {
    notice.textContent = "This page could not be refreshed, so it may be out of date. Reload it.";
    holdingStill(inUse(), () => (notice.hidden = false));
  }
  setTimeout(refresh, 1000 * parts[0].dataset.refresh);
}

const parts = [...document.querySelectorAll("[data-refresh]")];
if (parts.length) setTimeout(refresh, 1000 * parts[0].dataset.refresh);
