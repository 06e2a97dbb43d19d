const POLL_MS = 400;
const NOTICE_MS = 8000;

const view = { key: "", chosen: null, isPinned: false, requests: [], lastSerial: null, noticeUntil: 0 };

async function ask(path, body) {
  const response = await fetch(`admin/${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: view.key ? { Authorization: `Bearer ${view.key}` } : {},
    signal: body ? undefined : AbortSignal.timeout(10000),
  });
  const reply = await response.json();
  if (!response.ok) throw Object.assign(new Error(reply.error.message), { status: response.status });
  return reply;
}

function notify(message, forMs = 0) {
  if (!message && Date.now() < view.noticeUntil) return;
  Object.assign(byId("notice"), { textContent: message, hidden: !message });
  view.noticeUntil = Date.now() + forMs;
}

const act = (path, body) => ask(path, body).catch((error) => notify(error.message, NOTICE_MS));
const pathOf = (request) => `requests/${encodeURIComponent(request)}`;

function choose(id) {
  Object.assign(view, { chosen: id, isPinned: true });
}

function drain(id) {
  if (confirm(`Move every answer off the unit of ${id}, and restart it?`)) {
    act(`instances/${encodeURIComponent(id)}/drain`, { restart: true });
  }
}

function drawDestinations(cluster, request) {
  const ids = cluster.instances.filter((i) => i.state === "ready" && i.id !== request.instance).map((i) => i.id);
  const select = byId("destination");
  if (select.dataset.ids === ids.join()) return;
  select.dataset.ids = ids.join();
  select.replaceChildren(new Option("wherever there is room", ""), ...ids.map((id) => new Option(id)));
}

// It follows the latest migration until the viewer picks a request.
async function drawChosen(cluster, fresh) {
  const isLive = view.requests.some((request) => request.id === view.chosen);
  if (!view.isPinned) view.chosen = fresh.at(-1)?.request ?? (isLive ? view.chosen : view.requests[0]?.id) ?? view.chosen;
  const request = view.chosen && (await ask(pathOf(view.chosen)).catch(() => null));
  byId("actions").hidden = request?.state !== "running";
  if (request) {
    drawTimeline(request);
    drawDestinations(cluster, request);
  } else {
    Object.assign(view, { chosen: null, isPinned: false });
    byId("chosen").textContent = "";
    byId("timeline").replaceChildren(html("span", { class: "faint" }, "Send a request, and it will show here."));
  }
}

async function refresh() {
  const [cluster, { requests }, activity] = await Promise.all(["instances", "requests", "activity"].map((path) => ask(path)));
  const fresh = activity.migrations.filter((move) => move.serial > (view.lastSerial ?? Infinity));
  Object.assign(view, { requests, lastSerial: activity.migrations.at(-1)?.serial ?? 0 });
  await drawChosen(cluster, fresh);
  drawCluster(cluster, requests);
  drawMoves(activity.migrations, fresh);
  drawCharts(activity.seconds);
  byId("try").disabled = !requests.some((request) => request.instance);
}

// The slower the server answers, the less often it is asked.
async function poll() {
  const began = performance.now();
  let failure = null;
  if (!document.hidden) await refresh().catch((error) => (failure = error));
  notify(failure ? (failure.status ? failure.message : "The server isn't answering.") : "");
  byId("login").hidden = failure?.status !== 401;
  document.querySelector("main").classList.toggle("stale", Boolean(failure));
  setTimeout(poll, Math.min(5000, Math.max(POLL_MS, 4 * (performance.now() - began))));
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  view.key = byId("key").value;
};
byId("migrate").onclick = () => act(`${pathOf(view.chosen)}/migrate`, { to: byId("destination").value || null });
byId("try").onclick = () => {
  const running = view.requests.filter((request) => request.instance);
  choose((running.find((request) => request.id === view.chosen) ?? running.at(-1)).id);
  act(`${pathOf(view.chosen)}/migrate`, {});
};
poll();
