"""The console, in a real Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import Cluster, text_index, vector_index

HOSTILE = '<img src=x onerror="document.title=1"> 😀 raft <b>log</b>'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def table(cluster):
    columns = {"id": "int64", "body": "string", "emb": 2}
    table = cluster.create(columns, "notes", indexes=[text_index(), vector_index()], auto_compact=False, history_seconds=0)
    for word in ("old", "new"):
        table.upsert({"id": key, "body": f"{word} bitmap", "emb": [key, 0]} for key in range(20))
        table.flush()
    table.upsert([{"id": 2**63 - 1, "body": HOSTILE}])
    table.call("POST", "/compact", {"node": "n2"})
    return table


def body_rows(page, name):
    return page.get_by_role("table", name=name, exact=True).locator("tbody tr")


def test_the_map_shows_nodes_shards_and_leaders(page, table):
    page.goto(f"http://{table.node.address}/")
    expect(body_rows(page, "Nodes")).to_have_count(3)
    expect(page.get_by_role("img", name=re.compile("^shard"))).to_have_count(6)
    expect(page.get_by_role("img", name=re.compile("leader"))).to_have_count(2)


def test_a_search_by_keyboard_shows_row_text_as_text(page, table):
    page.goto(f"http://{table.node.address}/")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_count(2)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(body_rows(page, "Replicas")).to_have_count(6)
    page.keyboard.press("Tab")
    page.keyboard.type("raft\n")
    expect(body_rows(page, "Rows").locator("td").first).to_have_text(str(2**63 - 1))
    expect(body_rows(page, "Rows")).to_contain_text(HOSTILE)
    expect(page.locator("mark")).to_have_text("raft")
    expect(body_rows(page, "Plan")).to_have_count(2)
    assert (page.locator("#results img, #results b").count(), page.title()) == (0, "notes · Lockstep")


def test_replicas_side_by_side_and_a_bad_filter(page, table):
    page.goto(f"http://{table.node.address}/#/tables/notes")
    page.get_by_label("Near").fill("[3, 0]")
    page.get_by_label("Filter").fill("idd < 4")
    page.get_by_role("button", name="Compare replicas").click()
    expect(page.get_by_role("alert")).to_contain_text('did you mean "id"')
    page.get_by_label("Filter").fill("id < 4")
    page.get_by_role("button", name="Compare replicas").click()
    expect(page.locator("#results")).to_contain_text("Identical on 3 nodes")
    expect(page.locator(".replica")).to_contain_text(["20 hidden rows", "· 0 hidden rows", "20 hidden rows"])
    expect(page.get_by_role("list", name="Rows on n3").locator(".key")).to_have_text(["3", "2", "1", "0"])


def test_the_nodes_are_shown_without_a_majority(page, own_cluster):
    for node in own_cluster.nodes[1:]:
        node.kill()
    page.goto(f"http://{own_cluster.nodes[0].address}/")
    expect(body_rows(page, "Nodes").locator("td:nth-child(2)")).to_have_text(["up", "down", "down"])


def test_warnings_and_events_are_shown_as_text(page, tmp_path):
    with Cluster(tmp_path, flags=["--slow-query-ms", "0"]) as cluster:
        table = cluster.create({"id": "int64", "body": "string"}, "lone", shards=1, replicas=1)
        table.query(filter=f"body = '{HOSTILE}'")
        page.goto(f"http://{table.node.address}/")
        expect(body_rows(page, "Warnings").get_by_role("link")).to_have_text(["lone"])
        expect(body_rows(page, "Nodes").filter(has_text="no: lone")).to_have_count(1)
        expect(body_rows(page, "Events").filter(has_text=HOSTILE)).to_have_count(1)
        expect(page.get_by_text("feature level 2", exact=False).first).to_be_visible()
        assert page.locator("main img, main b").count() == 0


def test_light_and_dark(page, table):
    page.goto(f"http://{table.node.address}/")
    for scheme, background in [("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 23, 28)")]:
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)


def test_it_asks_for_a_token(page, tmp_path):
    token = "console-reader-0123456789abcdef"
    (tmp_path / "tokens").write_text(f"{token} read\n")
    with Cluster(tmp_path / "cluster", size=1, flags=["--token-file", tmp_path / "tokens"]) as cluster:
        page.goto(f"http://{cluster.nodes[0].address}/")
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_be_visible()
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(f"{token}\n")
        expect(body_rows(page, "Nodes")).to_have_count(1)
        page.get_by_role("button", name="Forget token").click()
        expect(page.get_by_label("Token")).to_be_visible()
