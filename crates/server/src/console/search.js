// The search box: one query with its plan, or the same query at one snapshot on every replica.

import { request, tablePath } from "./api.js";
import { count, counted, element, grid, muted, section, verdict } from "./dom.js";

const LONGEST_CELL = 300;
const RANKS = ["_score", "_distance"];

// `current` gives the table's latest description.
export function searchPanel(current) {
  const field = (label, attributes, style) => element("label", { class: style }, label, element("input", { spellcheck: "false", ...attributes }));
  const has = (kind) => current().indexes.filter((index) => index.kind === kind);
  const vectorColumns = has("vector").map(({ column }) => element("option", { value: column }, column));
  const form = element(
    "form",
    { role: "search" },
    has("text").length > 0 && field("Text", { name: "text", type: "search", placeholder: 'words or "a phrase"' }),
    vectorColumns.length > 0 && field("Near", { name: "near", placeholder: "0.1, 0.2, …" }),
    vectorColumns.length > 1 && element("label", {}, "Vector column", element("select", { name: "column" }, vectorColumns)),
    field("Filter", { name: "filter", placeholder: "SQL, such as price < 10" }),
    field("Limit", { name: "limit", type: "number", min: 1, max: 1000, value: 10, required: "" }, "narrow"),
    element("button", { class: "primary", value: "search" }, "Search"),
    element("button", { value: "compare" }, "Compare replicas"),
  );
  const results = element("div", { id: "results", "aria-live": "polite" });
  let latest;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    latest = event;
    const run = async () => (event.submitter?.value === "compare" ? compare : search)(current(), queryOf(new FormData(form)));
    const shown = await run().catch((error) => [problem(error)]);
    if (latest === event) results.replaceChildren(...shown);
  });
  return element("div", {}, form, results);
}

const problem = (error) => element("p", { class: "problem", role: "alert" }, error.message);
const ask = (table, query) => request(`${tablePath(table.name)}/query`, query);

function queryOf(form) {
  const [text, near, filter] = ["text", "near", "filter"].map((name) => form.get(name)?.trim());
  const query = { limit: Number(form.get("limit")), count: true };
  if (text) Object.assign(query, { text: { query: text }, highlight: { columns: [] } });
  if (near) query.vector = { near: numbers(near), column: form.get("column") ?? undefined };
  if (filter) query.filter = filter;
  return query;
}

function numbers(text) {
  return text.split(/[\s,[\]]+/).filter(Boolean).map((word) => {
    if (!Number.isFinite(Number(word))) throw new Error(`Near: ${word} is not a number.`);
    return Number(word);
  });
}

async function search(table, query) {
  const started = performance.now();
  const reply = await ask(table, { ...query, explain: true });
  const summary = `${count(reply.rows.length)} of ${counted(reply.total, "matching row")} in ${Math.round(performance.now() - started)} ms`;
  const names = Object.keys(reply.rows[0] ?? {}).filter((name) => name !== "_highlights");
  const plan = grid("Plan", [
    ["Shard", (shard) => String(shard.shard)],
    ["Node", (shard) => shard.node],
    ["Indexes", (shard) => shard.indexes.join(", ")],
    ["Pushed limit", (shard) => String(shard.limit ?? ""), true],
    ["Blocks read", (shard) => `${count(shard.blocks_read)} of ${count(shard.blocks)}`, true],
    ["Rows read", (shard) => count(shard.rows_read), true],
  ], reply.plan.shards);
  return [element("p", { class: "muted" }, summary), rows(names, reply.rows), section("Plan", plan)];
}

async function compare(table, query) {
  const first = await ask(table, query);
  const nodes = [...new Set(table.layout.map((replica) => replica.node))].sort();
  const replies = await Promise.all(nodes.map((replica) => ask(table, { ...query, replica, snapshot: first.snapshot }).catch((error) => ({ error }))));
  const answer = (reply) => JSON.stringify([reply.rows, reply.total]);
  const answered = replies.filter((reply) => !reply.error);
  const same = answered.every((reply) => answer(reply) === answer(first));
  const summary = !same ? "The replicas differ." : answered.length < nodes.length
    ? `Only ${answered.length} of ${nodes.length} nodes answered.`
    : `Identical on ${counted(nodes.length, "node")}: the same rows, order and scores.`;
  const panels = nodes.map((node, number) => {
    const total = (field) => table.layout.filter((replica) => replica.node === node).reduce((sum, replica) => sum + replica[field], 0);
    const layout = `${counted(total("generations"), "generation")} · ${counted(total("hidden_rows"), "hidden row")}`;
    const { error, rows: found } = replies[number];
    return element("div", { class: "replica" }, element("h3", {}, node), muted(layout), error ? problem(error) : hits(`Rows on ${node}`, table.key, found));
  });
  return [element("p", {}, verdict(same && answered.length === nodes.length, summary)), element("div", { class: "columns" }, panels)];
}

function rows(names, found) {
  const numeric = (name) => found.some((row) => typeof row[name] === "number");
  return grid("Rows", names.map((name) => [name, (row) => cell(row, name), numeric(name)]), found);
}

// For a narrow panel: each row's key and every digit of its rank, above its matching words.
function hits(label, key, found) {
  const hit = (row) => {
    const rank = RANKS.find((name) => name in row);
    const snippet = Object.values(row._highlights ?? {}).find(({ matches }) => matches.length);
    return element(
      "li",
      {},
      element("span", { class: "key" }, key.map((name) => plain(row[name])).join(", ")),
      rank && element("span", { class: "number", title: rank }, String(row[rank])),
      snippet && element("p", {}, marked(snippet)),
    );
  };
  return found.length ? element("ol", { class: "hits", "aria-label": label }, found.map(hit)) : element("p", {}, "No rows match.");
}

function cell(row, name) {
  const highlight = Object.hasOwn(row._highlights ?? {}, name) && row._highlights[name];
  if (highlight?.matches?.length) return marked(highlight);
  return row[name] === null ? muted("NULL") : plain(row[name]);
}

function plain(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value);
  return text.length > LONGEST_CELL ? `${text.slice(0, LONGEST_CELL)}…` : text;
}

// Matches are ranges of code points, which a string's own indexes are not.
function marked({ text, matches }) {
  const points = [...text];
  let done = 0;
  const pieces = matches.filter(([start, end]) => start < end).flatMap(([start, end]) => {
    const [before, match] = [points.slice(done, start), points.slice(Math.max(start, done), end)];
    done = Math.max(done, end);
    return [before.join(""), element("mark", {}, match.join(""))];
  });
  return [...pieces, points.slice(done).join("")];
}
