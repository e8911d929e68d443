// Every page works without this. It adds the live tail, the live schema preview, and a question before what cannot be undone.

// Swaps in one part of a page that the server has rendered, and so escaped.
async function refresh(id, url, options) {
  const response = await fetch(url, options);
  const part = new DOMParser().parseFromString(await response.text(), "text/html").getElementById(id);
  if (!part) throw new Error("signed out");
  const shown = document.getElementById(id);
  if (options?.signal?.aborted || shown.isEqualNode(part)) return;
  const focused = shown.contains(document.activeElement) && document.activeElement.href;
  shown.replaceWith(part);
  [...part.querySelectorAll("a")].find((link) => link.href === focused)?.focus({ preventScroll: true });
}

const tail = document.querySelector("[data-tail]");
if (tail) {
  const poll = async () => {
    try {
      const selection = getSelection();
      const isSelecting = !selection.isCollapsed && document.getElementById("results").contains(selection.anchorNode);
      if (!document.hidden && !isSelecting) await refresh("results", location.href);
      tail.textContent = isSelecting ? "Paused while text is selected" : "Live";
    } catch {
      tail.textContent = "Not live: the gateway is away, or you are signed out";
    }
    setTimeout(poll, 2000);
  };
  poll();
}

const policy = document.querySelector("[data-preview]");
let typing, previewing;
policy?.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    previewing?.abort();
    previewing = new AbortController();
    const body = new URLSearchParams(new FormData(policy));
    body.set("intent", "preview");
    refresh("seen", policy.action, { method: "POST", body, signal: previewing.signal }).catch(() => {});
  }, 300);
});

// Or a reload would ask to post the form again.
if (document.getElementById("secret")) history.replaceState(null, "", location.href);

// A second click would make the browser drop the answer to the first, which may already be on its way to an application.
const DOUBLE_CLICK_MS = 2000;
const sentAt = new WeakMap();

document.addEventListener("submit", (event) => {
  const form = event.target;
  const question = event.submitter?.dataset.confirm;
  const wasJustSent = form.method === "post" && Date.now() - sentAt.get(form) < DOUBLE_CLICK_MS;
  if (wasJustSent || (question && !confirm(question))) {
    event.preventDefault();
  } else {
    sentAt.set(form, Date.now());
  }
});
