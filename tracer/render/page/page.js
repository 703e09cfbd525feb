// Draws the flame graph. Names are untrusted, and only ever become text nodes.
"use strict";

const {mode, unit, tree} = JSON.parse(document.getElementById("data").textContent);
const [holder, details, search] = ["flame", "details", "search"].map(id => document.getElementById(id));
const NEUTRAL = [176, 196, 214], RED = [240, 106, 96], AMBER = [245, 190, 80], BLUE = [88, 160, 240];
const MATCH = "#d9a3f5";

function size(value) {
  if (unit !== "bytes") return `${value.toLocaleString("en")} ${unit}`;
  const step = Math.min(4, Math.floor(Math.log2(Math.max(1, Math.abs(value))) / 10));
  return step ? `${(value / 1024 ** step).toFixed(1)} ${"KMGT"[step - 1]}iB` : `${Math.round(value)} B`;
}

function blend(colour, share) {
  const weight = share > 0 ? 0.25 + 0.75 * Math.min(1, share) : 0;
  return `rgb(${NEUTRAL.map((part, index) => part + (colour[index] - part) * weight)})`;
}

function colour({data: {value, amounts: [first, second]}, highlight}) {
  if (highlight) return MATCH;
  if (mode === "diff") return blend(second > first ? RED : BLUE, Math.abs(second - first) / value);
  return first ? blend(RED, first / value) : blend(AMBER, second / value);
}

function label({data: {name, value, amounts: [first, second]}}) {
  if (mode === "diff") return `${name}: ${size(first)} to ${size(second)}`;
  const parts = [`${size(value)} (${(100 * value / tree.value).toFixed(1)}%)`];
  if (first) parts.push(`${size(first)} lost`);
  if (second) parts.push(`${size(second)} growing`);
  return `${name}: ${parts.join(", ")}`;
}

const keys = {
  diff: {more: RED, less: BLUE, same: NEUTRAL},
  verdict: {lost: RED, growing: AMBER, steady: NEUTRAL},
  census: {lost: RED, kept: NEUTRAL},
}[mode];
for (const [name, parts] of unit === "bytes" ? Object.entries(keys) : []) {
  const key = Object.assign(document.createElement("span"), {className: "key", textContent: name});
  key.style.setProperty("--colour", `rgb(${parts})`);
  document.getElementById("legend").append(key);
}

const graph = d3.flamegraph()
  .width(holder.clientWidth)
  .cellHeight(19)
  .minFrameSize(1)
  .transitionDuration(0)
  .inverted(true)
  .sort((a, b) => b.data.value - a.data.value)
  .setColorMapper(colour)
  .setLabelHandler(label)
  .setDetailsHandler(text => { if (text) details.textContent = text; })
  .setSearchMatch(({data}, term) => term !== "" && data.name.toLowerCase().includes(term.toLowerCase()))
  .setSearchHandler((_matches, sum) => { details.textContent = search.value ? `Matches: ${size(sum)}` : ""; });
d3.select(holder).datum(tree).call(graph);

search.addEventListener("input", () => graph.search(search.value));
document.getElementById("reset").addEventListener("click", () => graph.resetZoom());
