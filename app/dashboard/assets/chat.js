// Streams a job's answer into its page. The model's text only ever becomes text nodes.
"use strict";

const { root } = document.documentElement.dataset;
const byId = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const unfinished = () => ["queued", "running"].includes(byId("progress").dataset.status);
const hasKeyboard = matchMedia("(pointer: fine)").matches;

// Follows the answer down the page, unless the reader has scrolled away.
function keepInView(change) {
  const covered = () => byId("reply").getBoundingClientRect().bottom + 16 - (innerHeight - (byId("send")?.offsetHeight ?? 0));
  const following = covered() < 60;
  change();
  if (following && covered() > 0) scrollBy(0, covered());
}

async function refreshProgress(job) {
  try {
    const fresh = (await fetchPage(`${root}/jobs/${job}/progress`)).getElementById("progress");
    if (unfinished() && !fresh.isEqualNode(byId("progress"))) keepInView(() => byId("progress").replaceWith(fresh));
  } catch {
    // The gateway may be restarting. The job is not, and the next try will tell.
  }
}

// Resolves when the stream has ended; it is taken up again after any other break.
function stream(job) {
  let last = 0;
  let pending = { answer: "", reasoning: "" };
  let started = false;
  let drawing = false;

  function draw() {
    drawing = false;
    keepInView(() => {
      for (const [id, text] of Object.entries(pending)) {
        // The stream starts from the beginning, so it replaces what the page came with.
        if (!started) byId(id).replaceChildren();
        if (text) byId(id).append(text);
      }
      if (pending.reasoning) byId("thinking").hidden = false;
    });
    started = true;
    pending = { answer: "", reasoning: "" };
  }

  return new Promise(function open(resolve) {
    const source = new EventSource(`${root}/v1/jobs/${job}/events?after=${last}`);
    source.onerror = () => {
      source.close();
      setTimeout(open, 1000, resolve);
    };
    source.onmessage = ({ data, lastEventId }) => {
      const chunk = data === "[DONE]" ? null : JSON.parse(data);
      if (!chunk || chunk.error) {
        source.close();
        if (drawing) draw();
        return resolve(!chunk);
      }
      if (!last) refreshProgress(job);
      last = lastEventId;
      const choice = chunk.choices?.find((each) => !each.index);
      pending.answer += choice?.delta?.content ?? choice?.text ?? "";
      pending.reasoning += choice?.delta?.reasoning_content ?? choice?.delta?.reasoning ?? "";
      if (!drawing) requestAnimationFrame(draw);
      drawing = true;
    };
  });
}

async function follow(reply) {
  const job = reply.dataset.job;
  let ended = false;
  const streamed = "streams" in reply.dataset && stream(job).finally(() => (ended = true));
  while (unfinished()) {
    await (streamed && !ended ? Promise.race([pause(1000), streamed]) : pause(1000));
    await refreshProgress(job);
  }
  // A whole answer that did not arrive whole is best had from the server.
  if (!(await streamed) && byId("progress").dataset.status === "completed") return location.reload();
  if (!byId("send")) return;
  if (document.activeElement === byId("stop")) byId("send").elements.message.focus({ preventScroll: true });
  byId("stop").remove();
  byId("submit").hidden = byId("submit").disabled = false;
}

async function awaitModel() {
  do await pause(2000);
  while (await fetchPage(location.href).then((page) => page.getElementById("no-models"), () => true));
  location.reload();
}

const message = byId("send")?.elements.message;
message?.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
  event.preventDefault();
  if (!byId("submit").disabled) byId("send").requestSubmit();
});
// After the browser has gone to the URL's fragment, which takes the focus.
addEventListener("load", () => setTimeout(() => {
  if (hasKeyboard && document.activeElement === document.body) message?.focus({ preventScroll: true });
}));

// Stopping in place keeps a follow-up that is being typed.
byId("stopping")?.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)), redirect: "manual" });
});

if (byId("reply") && unfinished()) follow(byId("reply"));
if (byId("no-models")) awaitModel();
