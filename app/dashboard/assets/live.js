// Refreshes the parts of a page that are marked data-live, in place, unless someone is using them.
"use strict";

const refresh = document.getElementById("refresh");
let refreshTimer;

// Changes `old` to match `fresh` node by node, which keeps scroll positions and open details.
function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const olds = [...old.childNodes];
  const freshes = [...fresh.childNodes];
  freshes.forEach((child, place) => (olds[place] ? morph(olds[place], child) : old.append(child)));
  olds.slice(freshes.length).forEach((child) => child.remove());
}

// A row must not turn into another under a tick, a choice not yet saved, or the keyboard.
function inUse(part) {
  const selection = getSelection();
  const changed = (select) => [...select.options].some((each, place) => each.selected && !each.defaultSelected && (place || select.querySelector("[selected]")));
  return (
    part.querySelector("[type=checkbox]:checked, select:focus, :is(a, button, input):focus-visible") ||
    [...part.querySelectorAll("select")].some(changed) ||
    (!selection.isCollapsed && selection.containsNode(part, true))
  );
}

async function refreshPage() {
  if (!document.hidden) {
    try {
      const page = await fetchPage(location.href);
      for (const part of document.querySelectorAll("[data-live]")) {
        // Not part.id: in a form, that is its field named "id".
        const fresh = page.getElementById(part.getAttribute("id"));
        if (fresh && !inUse(part)) morph(part, fresh);
      }
      document.getElementById("stale").hidden = true;
    } catch {
      document.getElementById("stale").hidden = false;
    }
  }
  schedule();
}

function schedule() {
  clearTimeout(refreshTimer);
  if (Number(refresh.value)) refreshTimer = setTimeout(refreshPage, refresh.value * 1000);
}

if (refresh) {
  refresh.value = localStorage.getItem("inferq.refresh") ?? refresh.value;
  refresh.addEventListener("change", () => {
    localStorage.setItem("inferq.refresh", refresh.value);
    schedule();
  });
  document.addEventListener("visibilitychange", () => Number(refresh.value) && refreshPage());
  schedule();
}

// Reloading must not make a second key.
if (document.querySelector("[data-made]")) history.replaceState(null, "", location.href);
