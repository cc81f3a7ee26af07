// Picks the page from the address, keeps it fresh, and asks for a token when the API wants one.

import { request, token } from "./api.js";
import { clusterPage, tableLink } from "./cluster.js";
import { element, show } from "./dom.js";
import { tablePage } from "./table.js";

const REFRESH_MILLISECONDS = 3000;
const [navigation, problem, signIn, signOut, tokenField, view] =
  ["navigation", "problem", "sign-in", "sign-out", "token", "view"].map((id) => document.getElementById(id));

let page;

function open() {
  const table = location.hash.match(/^#\/tables\/([\w-]+)$/)?.[1];
  const content = element("div", {});
  view.replaceChildren(content);
  document.title = table ? `${table} · Lockstep` : "Lockstep";
  signIn.hidden = true;
  signOut.hidden = !token.get();
  page = { table, refresh: table ? tablePage(content, table) : clusterPage(content) };
  keepFresh(page);
}

async function keepFresh(own) {
  while (page === own) {
    const error = document.hidden ? undefined : await refresh(own).catch((caught) => caught);
    if (page !== own) return;
    problem.textContent = error?.message ?? "";
    problem.hidden = !error;
    if (error?.code === "unauthenticated") return askForToken();
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
  }
}

async function refresh(own) {
  const listing = request("/v1/tables").then(({ tables }) => tables);
  await Promise.all([listing.then((tables) => page === own && drawNavigation(own, tables)), own.refresh(listing)]);
}

function drawNavigation(own, tables) {
  const links = [
    element("a", { href: "#/" }, "Cluster"),
    element("h2", {}, "Tables"),
    ...tables.map(({ name }) => tableLink(name)),
  ];
  const current = own.table ? `#/tables/${own.table}` : "#/";
  const mark = (link) => (link.getAttribute("href") === current ? link.setAttribute("aria-current", "page") : link.removeAttribute("aria-current"));
  // Marking the links that are there, and not replacing them, keeps the keyboard's place.
  [...links, ...navigation.children].forEach(mark);
  show(navigation, links);
}

function askForToken() {
  problem.hidden = !token.get();
  token.forget();
  view.replaceChildren();
  navigation.replaceChildren();
  signOut.hidden = true;
  signIn.hidden = false;
  tokenField.focus();
}

signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(tokenField.value.trim());
  tokenField.value = "";
  open();
});
signOut.addEventListener("click", () => {
  token.forget();
  open();
});
addEventListener("hashchange", open);
open();
