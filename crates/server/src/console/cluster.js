// The cluster's page: its nodes, which of them holds and leads each shard, and their newest events.

import { request, tablePath } from "./api.js";
import { count, counted, element, grid, muted, section, show, verdict } from "./dom.js";

// Describing a table asks all of its replicas, so the map stops at this many.
const MAPPED_TABLES = 50;
const SHOWN_EVENTS = 20;

export const tableLink = (name, attributes = {}) => element("a", { href: `#/tables/${name}`, ...attributes }, name);

// The nodes are drawn first and by themselves, since without a majority the tables cannot be listed.
export function clusterPage(view) {
  const [members, shards, journal] = [1, 2, 3].map(() => element("div", {}));
  view.append(members, shards, journal);
  return async (listing) => {
    const cluster = await request("/v1/cluster");
    const up = cluster.nodes.filter((node) => node.state !== "down").length;
    show(
      members,
      element("h1", {}, "Cluster"),
      element("p", { class: "muted" }, `${up} of ${counted(cluster.nodes.length, "node")} up · ${counted(cluster.moves, "replica move")} in progress · feature level ${cluster.feature_level}`),
      cluster.warnings.length > 0 && section("Warnings", warnings(cluster.warnings)),
      section("Nodes", nodes(cluster.nodes)),
    );
    // Only an admin's token that is not limited to some tables may read the events.
    const recent = await request(`/v1/cluster/events?limit=${SHOWN_EVENTS}`).catch(() => undefined);
    show(journal, recent && section("Events", events(recent.events)));
    const listed = await listing.catch(() => undefined);
    if (!listed) return show(shards);
    const tables = await Promise.all(listed.slice(0, MAPPED_TABLES).map(({ name }) => request(tablePath(name)).catch(() => ({ name }))));
    show(
      shards,
      section("Shards", tables.length ? map(cluster.nodes, tables) : muted("No tables yet. Try: lockstep load TABLE FILE")),
      listed.length > MAPPED_TABLES && muted(`The first ${MAPPED_TABLES} of ${listed.length} tables are shown.`),
    );
  };
}

function nodes(all) {
  return grid("Nodes", [
    ["Node", (node) => node.name],
    ["State", (node) => verdict(node.state === "up", node.state)],
    ["Peer address", (node) => node.peer_address],
    ...(all.some((node) => node.zone) ? [["Zone", (node) => node.zone]] : []),
    ["Version", (node) => node.version],
    ["Level", (node) => node.feature_level, true],
    ["Safe to stop", (node) => (node.safe_to_stop ? "yes" : node.needed_by.length ? `no: ${node.needed_by.join(", ")}` : "no")],
    ["Replicas", (node) => count(node.replicas), true],
    ["Leaders", (node) => count(node.leaders), true],
    ["Lag", (node) => count(node.lag), true],
  ], all);
}

function warnings(all) {
  return grid("Warnings", [["Table", (warning) => tableLink(warning.table)], ["Warning", (warning) => verdict(false, warning.message)]], all);
}

function events(all) {
  return grid("Events", [
    ["At", (event) => event.at],
    ["Node", (event) => event.node],
    ["Kind", (event) => event.kind],
    ["Message", (event) => event.message],
  ], all);
}

function map(all, tables) {
  const held = (node) => (table) =>
    table.layout
      ? element("div", { class: "shards" }, table.layout.filter((replica) => replica.node === node.name).map(chip))
      : muted("unavailable");
  return [
    grid("Shards", [["Table", (table) => tableLink(table.name)], ...all.map((node) => [node.name, held(node)])], tables),
    element("p", { class: "muted" }, "A filled shard is a leader, and a crossed one is unreachable. −n is how many log entries it is behind."),
  ];
}

function chip({ shard, leader, reachable, lag }) {
  const role = !reachable ? "unreachable" : leader ? "leader" : "follower";
  const label = `shard ${shard}, ${role}${lag ? `, ${lag} entries behind` : ""}`;
  return element("span", { class: `shard ${role}`, role: "img", title: label, "aria-label": label }, `${shard}${lag ? ` −${lag}` : ""}`);
}
