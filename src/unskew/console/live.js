// Keeps the parts marked data-live current. Every page also works without it.
const SECONDS = 2;

async function refresh() {
  const answer = await fetch(location.href);
  if (!answer.ok) throw new Error(answer.statusText);
  const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    const selection = getSelection();
    if (!next || (!selection.isCollapsed && selection.containsNode(part, true))) continue;
    for (const open of part.querySelectorAll("details[open]")) fresh.getElementById(open.id)?.setAttribute("open", "");
    if (next.innerHTML === part.innerHTML) continue;
    const focused = part.contains(document.activeElement) && document.activeElement.id;
    part.replaceChildren(...next.childNodes);
    if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  }
}

async function keepCurrent() {
  if (!document.hidden) {
    document.getElementById("cut-off").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(keepCurrent, 1000 * SECONDS);
}

setTimeout(keepCurrent, 1000 * SECONDS);
