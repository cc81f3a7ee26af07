// A table's page: the search box, its schema and indexes, and how each replica stores it.

import { request, tablePath } from "./api.js";
import { bytes, count, counted, element, grid, section, show, verdict } from "./dom.js";
import { searchPanel } from "./search.js";

export function tablePage(view, name) {
  const [heading, search, details] = [1, 2, 3].map(() => element("div", {}));
  view.append(heading, search, details);
  let table, searchedIndexes;
  return async () => {
    table = await request(tablePath(name));
    const facts = [counted(table.rows, "row"), counted(table.shards, "shard"), counted(table.replicas, "replica")];
    show(heading, element("h1", {}, table.name), element("p", { class: "muted" }, facts.join(" · ")));
    // The form is rebuilt only when its fields would change, so that a refresh never clears it.
    const indexNames = table.indexes.map((index) => index.name).join();
    if (indexNames !== searchedIndexes) search.replaceChildren(searchPanel(() => table));
    searchedIndexes = indexNames;
    show(
      details,
      element("div", { class: "columns" }, section("Columns", columns(table)), section("Indexes", indexes(table))),
      section("Replicas", replicas(table)),
    );
  };
}

function columns(table) {
  const roles = ({ name }) =>
    [table.key.includes(name) && "key", table.sequence === name && "sequence", table.expires === name && "expires"].filter(Boolean).join(", ");
  return grid("Columns", [
    ["Name", (column) => column.name],
    ["Type", (column) => (column.dimensions ? `vector(${[column.dimensions, column.element].filter(Boolean).join(", ")})` : column.type)],
    ["Role", roles],
  ], table.columns);
}

function indexes(table) {
  return grid("Indexes", [
    ["Name", (index) => index.name],
    ["On", (index) => [index.column, index.path].filter(Boolean).join(".")],
    ["Kind", (index) => [index.kind, index.analyzer ?? index.metric ?? index.value_type, index.language].filter(Boolean).join(", ")],
    ["State", (index) => index.state],
    ["Recall", (index) => index.recall?.all.toFixed(3) ?? "", true],
  ], table.indexes);
}

function replicas(table) {
  return grid("Replicas", [
    ["Shard", (replica) => String(replica.shard)],
    ["Node", (replica) => replica.node],
    ["Role", (replica) => (!replica.reachable ? verdict(false, "unreachable") : replica.leader ? "leader" : "follower")],
    ["Rows", (replica) => count(replica.rows), true],
    ["Hidden rows", (replica) => count(replica.hidden_rows), true],
    ["Generations", (replica) => count(replica.generations), true],
    ["Size", (replica) => bytes(replica.bytes), true],
    ["Lag", (replica) => count(replica.lag), true],
  ], table.layout);
}
