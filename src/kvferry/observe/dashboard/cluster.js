const WHY = {
  dispatch: "to start",
  balance: "to make room",
  preempt: "as memory ran out",
  handoff: "once its prompt was read",
  drain: "as its instance was drained",
  failover: "as its unit broke",
  crash: "as its instance died",
  slow: "as its instance was slow",
  manual: "as an operator asked",
};
const MOST_PILLS = 24;
const MOST_MOVES = 6;
const MOST_ARROWS = 4;

const [units, boxes, pills, moves] = [new Kept(), new Kept(), new Kept(), new Kept()];

function pillsOf(requests) {
  const shown = requests.filter((request, index) => index < MOST_PILLS || request.id === view.chosen);
  const elements = shown.map(({ id, output_tokens }) => {
    const pill = pills.get(id, () =>
      html("button", { class: "pill", tint: tintOf(id), title: id, onclick: () => choose(id) }));
    pill.textContent = `${shortId(id)} · ${count(output_tokens)} tokens`;
    pill.classList.toggle("chosen", id === view.chosen);
    return pill;
  });
  const rest = requests.length - shown.length;
  return rest ? [...elements, html("small", {}, `and ${count(rest)} more`)] : elements;
}

function boxOf(instance, requests) {
  const { id, state, blocks_total: total } = instance;
  const box = boxes.get(id, () =>
    html("div", { "data-instance": id },
      html("div", { class: "title" }, html("b", {}, id), html("span", { class: "state" }),
        html("button", { title: "Move its unit's answers away, and restart it", onclick: () => drain(id) }, "Drain")),
      html("div", { class: "memory" }), html("small", {}), html("small", { class: "recomputes" }), html("div", { class: "pills" })));
  const [title, memory, caption, recomputes, residents] = box.children;
  box.className = `instance ${state}`;
  title.children[1].textContent = instance.role === "mixed" ? state : `${instance.role}, ${state}`;
  title.children[2].disabled = state !== "ready" && state !== "slow";

  // Requests may share blocks, so each is drawn as its part of what is held.
  const size = (request) => request.prompt_tokens + request.output_tokens;
  const tokens = requests.reduce((sum, request) => sum + size(request), 0);
  const width = (blocks) => ({ width: `${(100 * blocks) / (total || 1)}%` });
  memory.replaceChildren(
    ...requests.map((r) => html("i", { tint: tintOf(r.id), style: width((instance.blocks_held * size(r)) / tokens) })),
    html("i", { class: "cached", style: width(instance.blocks_cached) }));
  caption.textContent = total
    ? `Memory: ${percent(instance.blocks_held / total)} in use, ${percent(instance.blocks_cached / total)} cached`
    : (instance.waits_for ?? (state === "starting" ? "Loading the model" : "Not answering"));
  recomputes.textContent = instance.recompute_reason ? `It recomputes a request that moves, as ${instance.recompute_reason}.` : "";
  arrange(residents, pillsOf(requests));
  return box;
}

function drawCluster(cluster, requests) {
  const before = new Map([...document.querySelectorAll(".instance .pill")].map((pill) =>
    [pill, [pill.parentElement, pill.getBoundingClientRect()]]));
  const on = Map.groupBy(requests, (request) => request.instance);
  arrange(byId("units"), [...Map.groupBy(cluster.instances, (instance) => instance.unit)].map(([name, ranks]) => {
    const style = { flex: `${ranks.length} 1 ${ranks.length * 240}px` };
    const unit = units.get(name, () => html("div", { class: "unit", style }, html("small", {}, `Unit ${name}`)));
    arrange(unit, [unit.firstChild, ...ranks.map((rank) => boxOf(rank, on.get(rank.id) ?? []))]);
    return unit;
  }));
  const queued = on.get(null) ?? [];
  arrange(byId("queue"), [html("small", {}, queued.length ? "Waiting for room:" : "Nothing is waiting for room."), ...pillsOf(queued)]);
  byId("totals").textContent = `${requests.length - queued.length} running, ${queued.length} queued, under ${cluster.policy}`;
  for (const kept of [units, boxes, pills]) kept.endFrame();
  for (const [pill, [parent, from]] of before) if (pill.isConnected && pill.parentElement !== parent) fly(pill, from);
}

function fly(pill, from) {
  if (matchMedia("(prefers-reduced-motion: reduce)").matches) return;
  const to = pill.getBoundingClientRect();
  const [x, y] = [from.x - to.x, from.y - to.y];
  pill.animate(
    { transform: [`translate(${x}px, ${y}px)`, `translate(${x / 2}px, ${y / 2 - 60}px) scale(1.4)`, "none"] },
    { duration: 1200, easing: "ease-in-out" });
}

function costOf(move) {
  const pause = move.pause_s === null ? "" : `, paused ${duration(move.pause_s * 1000)}`;
  const kept = move.reused_tokens / (move.reused_tokens + move.computed_tokens || 1);
  return kept ? `kept ${percent(kept)} of its memory${pause}` : `rebuilt its memory${pause}`;
}

function drawArrow(move, withLabel) {
  const frame = byId("arrows").getBoundingClientRect();
  const [from, to] = [move.source, move.destination].map((id) => boxes.peek(id)?.getBoundingClientRect());
  if (!from || !to || move.source === move.destination) return;
  const [[x1, y1], [x2, y2]] = [from, to].map((box) => [box.x + box.width / 2 - frame.x, box.y - frame.y - 3]);
  const top = Math.min(y1, y2) - 58;
  byId("arrows").append(svg("g", { tint: tintOf(move.request) },
    svg("path", { d: `M${x1} ${y1}C${x1} ${top} ${x2} ${top} ${x2} ${y2}m-8 -10l8 10l8 -10` }),
    svg("text", { x: (x1 + x2) / 2, y: top + 6 }, withLabel ? `${shortId(move.request)} moved: ${costOf(move)}` : "")));
}

function drawMoves(migrations, fresh) {
  arrange(byId("moves"), migrations.slice(-MOST_MOVES).reverse().map((move) =>
    moves.get(`${move.serial} ${move.request}`, () =>
      html("li", {},
        html("button", { class: "pill", tint: tintOf(move.request), onclick: () => choose(move.request) }, shortId(move.request)),
        html("span", {}, `${move.source} → ${move.destination} ${WHY[move.reason]}`, html("small", {}, costOf(move)))))));
  moves.endFrame();
  if (fresh.length) byId("arrows").replaceChildren();
  for (const move of fresh.slice(-MOST_ARROWS)) drawArrow(move, move === fresh.at(-1));
}
