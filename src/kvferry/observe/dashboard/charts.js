const SPAN_S = 60;
const SMOOTH_S = 5;
const [BLUE, ORANGE] = ["var(--accent)", "var(--warn)"];

const level = (field) => (rows) => rows.at(-1)[field];
const ratio = (over, under, scale) => (rows) => {
  const sum = (field) => rows.reduce((total, row) => total + row[field], 0);
  return sum(under) ? (scale * sum(over)) / sum(under) : null;
};

const CHARTS = [
  ["Requests", count, [["running", BLUE, level("running")], ["queued", ORANGE, level("waiting")]]],
  ["First token", duration, [["mean", BLUE, ratio("ttft_s", "first_tokens", 1000)]]],
  ["Each later token", duration, [["mean", BLUE, ratio("gaps_s", "gaps", 1000)]]],
  ["Prompt hit rate", percent, [
    ["all", BLUE, ratio("reused_tokens", "prompt_tokens", 1)],
    ["store", ORANGE, ratio("store_tokens", "prompt_tokens", 1)],
  ]],
];

function chart([title, format, lines], seconds) {
  const now = seconds.at(-1)?.time_s;
  const series = lines.map(([, , value]) =>
    seconds
      .map((row, index) => [now - row.time_s, value(seconds.slice(Math.max(0, index + 1 - SMOOTH_S), index + 1))])
      .filter(([age, y]) => y !== null && age <= SPAN_S));
  const top = Math.max(1, ...series.flat().map(([, y]) => y));
  const point = ([age, y]) => `${295 - (age / SPAN_S) * 255} ${80 - (y / top) * 72}`;
  // A line breaks where nothing happened, and a lone point still shows as a dot.
  const path = (points) =>
    points.map((p, i) => (i && points[i - 1][0] - p[0] <= 3 ? `L${point(p)}` : `M${point(p)}h0`)).join("");
  const legend = lines.map(([name, tint], index) =>
    html("small", { tint }, `${name} ${series[index].length ? format(series[index].at(-1)[1]) : "–"}`));
  return html("figure", {}, html("figcaption", {}, title, ...legend),
    svg("svg", { viewBox: "0 0 300 96", role: "img", "aria-label": title },
      ...[[8, top], [80, 0]].flatMap(([y, value]) => [
        svg("line", { x1: 40, x2: 295, y1: y, y2: y }),
        svg("text", { x: 36, y: y + 3, "text-anchor": "end" }, format(value)),
      ]),
      svg("text", { x: 40, y: 94 }, "1 min ago"),
      svg("text", { x: 295, y: 94, "text-anchor": "end" }, "now"),
      ...series.map((points, index) => svg("path", { d: path(points), tint: lines[index][1] }))));
}

function drawCharts(seconds) {
  byId("charts").replaceChildren(...CHARTS.map((one) => chart(one, seconds)));
}

const MOST_LANES = 5;

function drawTimeline(request) {
  const tint = tintOf(request.id);
  const share = (ms) => `${(100 * ms) / request.age_ms}%`;
  const lanes = request.attempts.map((attempt, index) => {
    const tokens = (request.attempts[index + 1]?.first_index ?? request.output_tokens) - attempt.first_index;
    const style = { left: share(attempt.began_ms), width: share(attempt.ended_ms - attempt.began_ms) };
    const start = index
      ? `Came ${WHY[attempt.reason]}${attempt.pause_ms === null ? "" : `, pausing ${duration(attempt.pause_ms)}`}`
      : `Read a prompt of ${count(request.prompt_tokens)} tokens`;
    return html("div", { class: "lane" }, html("b", {}, attempt.instance),
      html("div", { class: "track" }, html("i", { tint, style })),
      html("small", {}, `${start}. Wrote ${count(tokens)} tokens.`));
  });
  byId("timeline").replaceChildren(...lanes.slice(-MOST_LANES));
  byId("chosen").textContent = `${request.id}, ${request.state}, ${duration(request.age_ms)}`;
}
