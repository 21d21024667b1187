"""What someone on call does in the console, in a real browser."""

import re

import openai
import pytest
from playwright.sync_api import expect

import killcord
from killcord.durable import Approval, ApprovalRequired
from killcord.testing import MockProvider, Reply
from tests import otlp
from tests.sidecar.console.shop import BAD_DEPLOY_ERROR, as_agent, bad_deploy, decide, minutes_ago, order
from tests.support import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _agents_use_the_shop(shop, monkeypatch):
    monkeypatch.setenv("KILLCORD_URL", shop.sidecar.url)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def test_a_live_run_is_watched_and_killed_and_its_agent_stops(shop, page):
    def loop():
        client = openai.OpenAI(base_url=provider.openai_url, api_key="none")
        with client, killcord.run("ponder", id="ponder/1 ?#&", steps=900), killcord.agent("critic"):
            while True:
                client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Again"}])

    with MockProvider(lambda _: Reply(delay=0.1)) as provider:
        shop.open(page, "runs")
        expect(region(page, "Live")).to_contain_text("Nothing is running")
        agent = as_agent(loop)
        row = region(page, "Live").get_by_role("row").filter(has_text="ponder")
        expect(row).to_contain_text("critic")
        expect(row).to_contain_text("of 900")
        steps = row.locator("[data-title=Steps] b")
        seen = int(steps.inner_text())
        eventually(lambda: int(steps.inner_text()) > seen)
        expect(row.get_by_role("meter", name="Steps")).not_to_have_attribute("aria-valuenow", "0")

        row.get_by_role("button", name="Kill").click()
        assert not agent.done()
        decide(page, "Kill run", Why="It loops: again", Your_name="Night shift")
        stopped = agent.exception(timeout=30)
        calls = len(provider.requests)
        assert isinstance(stopped, killcord.BudgetExceeded) and stopped.reason == "killed_by_operator"
        assert shop.sidecar.status("ponder/1 ?#&").kill.by == "Night shift"

        region(page, "Finished").get_by_role("link", name="ponder").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("Killed")
        expect(region(page, "Waterfall").get_by_role("link", name="chat gpt-4o").first).to_be_visible()
        assert len(provider.requests) == calls

    shop.open(page, "decided")
    cells = page.get_by_role("row").filter(has_text="ponder/1").get_by_role("cell")
    expect(cells).to_contain_text(["Night shift", "Killed", "It loops: again"])
    expect(cells.nth(1)).to_have_text("Night shift")


def test_settling_an_unknown_outcome_lowers_the_gauge(shop, page):
    for run_id, minutes in (("parcel-old", 20), ("parcel-new", 2)):
        attempts = [("reserve_part", "confirmed", f"R-{run_id}"), ("shipping_label", "unknown", None)]
        shop.send(*order(run_id, minutes, attempts=attempts), service="parcels")
    shop.open(page, service="parcels")
    gauge = region(page, "Unknown outcomes").locator("strong")
    expect(gauge).to_have_text("2")
    assert shop.metric("killcord_unknown_outcomes", service="parcels") == 2

    page.get_by_role("link", name="settle").click()
    expect(page.get_by_role("article")).to_contain_text("parcel-old")
    expect(region(page, "Confirmed")).to_contain_text("receipt R-parcel-old")
    expect(region(page, "Uncertain")).to_contain_text("Shipping label awaiting confirmation")
    page.get_by_role("button", name="It happened").click()
    decide(page, "Record receipt", Receipt="L-77", Your_name="Night shift")
    expect(page.get_by_role("article")).to_contain_text("Night shift decided that it happened, with receipt L-77")
    page.get_by_role("link", name="Next in the queue").click()
    expect(page.get_by_role("article")).to_contain_text("parcel-new")
    page.go_back(), page.go_back()
    expect(gauge).to_have_text("1")
    assert shop.metric("killcord_unknown_outcomes", service="parcels") == 1

    shop.open(page, "run", id="parcel-new")
    expect(region(page, "Progress")).to_contain_text("Reserve part confirmed; shipping label awaiting confirmation")
    page.get_by_role("button", name="It did not happen").click()
    expect(page.get_by_role("dialog").get_by_label("Your name")).to_have_count(0)
    decide(page, "Record as not done", How_you_checked="Rang the carrier")
    expect(region(page, "Progress")).to_contain_text("decided by Night shift: Rang the carrier")
    assert shop.metric("killcord_unknown_outcomes", service="parcels") == 0
    settled = shop.ask("/v1/operations", id="parcel-old/shipping_label")
    assert (settled["receipts"], settled["decided_by"]) == (["L-77"], "Night shift")


def test_a_decision_that_comes_too_late_is_refused_in_its_dialog(shop, page):
    shop.send(*order("raced", attempts=[("refund", "unknown", None)]), service="refunds")
    shop.open(page, "unknowns", service="refunds")
    page.get_by_role("button", name="It did not happen").click()
    shop.ask("/v1/operations/settle", {"id": "raced/refund", "receipt": "F-1", "by": "Day shift"})
    page.get_by_label("Your name").fill("Night shift")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("receipt 'F-1' by Day shift")
    assert shop.ask("/v1/operations", id="raced/refund")["decided_by"] == "Day shift"


def test_an_empty_queue_of_unknown_outcomes_says_whether_anything_is_measured(shop, page):
    shop.send(*order("known", attempts=[("refund", "confirmed", "F-3")]), service="knowing")
    for service, says in (("knowing", "No unknown outcome matches"), ("know", "Not measured")):
        shop.open(page, "unknowns", service=service)
        expect(page.get_by_role("heading", name=says, exact=True)).to_be_visible()


def test_a_receipt_overrules_a_not_done_only_once_that_has_been_shown(shop, page):
    shop.send(*order("disputed", attempts=[("refund", "unknown", None)]), service="disputes")
    shop.open(page, "unknowns", service="disputes")
    page.get_by_role("button", name="It happened").click()
    shop.ask("/v1/operations/settle", {"id": "disputed/refund", "not_done": True, "by": "Day shift", "note": "Rang"})
    page.get_by_label("Receipt").fill("F-2")
    page.get_by_label("Your name").fill("Night shift")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(re.compile("not done by Day shift.*Rang"))
    expect(page.get_by_label("Correct that decision")).not_to_be_checked()
    assert shop.ask("/v1/operations", id="disputed/refund")["state"] == "not_done"
    page.get_by_role("button", name="Cancel").click()

    shop.open(page, "run", id="disputed")
    page.get_by_role("button", name="It happened after all").click()
    page.get_by_label("Day shift said that it did not happen (Rang)").check()
    decide(page, "Record receipt", Receipt="F-2")
    assert shop.ask("/v1/operations", id="disputed/refund")["receipts"] == ["F-2"]


@pytest.mark.parametrize("verb", ["Resolve", "Resolve all"])
def test_a_second_resolution_is_shown_the_first(shop, page, verb):
    service = f"second-{len(verb)}"
    for number in range(2):
        shop.send(*order(f"{service}-{number}", letter=("stuck", "stuck")), service=service)
    shop.open(page, "dead-letters", service=service)
    page.get_by_role("button", name=re.compile(f"^{verb}( 2)?$")).click()
    ids = [letter["id"] for letter in shop.ask("/v1/dead-letters", service=service)["items"]]
    shop.ask("/v1/dead-letters/resolve", {"ids": ids, "by": "Day shift", "note": "Sent by post"})
    page.get_by_label("What was done").fill("Refunded")
    page.get_by_label("Your name").fill("Night shift")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(re.compile("by Day shift.*Sent by post"))


def test_one_click_leads_from_a_bad_deploy_to_its_top_pattern_and_failing_input(shop, page):
    bad_deploy(shop, "claims")
    shop.open(page)
    expect(region(page, "Dead-letter rate").locator(".deploy")).to_have_text("1.1")
    alarm = page.locator(".notice")
    expect(alarm).to_contain_text("claims 1.1 dead-letters 27.5% of its runs, up from 4.3% in 1.0")
    alarm.get_by_role("link").click()

    # Over both versions the carrier's timeout is the most frequent.
    patterns = page.get_by_role("navigation", name="Patterns").get_by_role("link")
    expect(patterns).to_have_text([re.compile(r"^Validation failed9warranty_months"), re.compile(r"^Carrier down2")])
    expect(page.get_by_role("article").locator("dd")).to_contain_text(["documents", "claims", "1.1"])
    expect(region(page, "What went wrong")).to_contain_text(BAD_DEPLOY_ERROR)
    expect(region(page, "Input")).to_contain_text("the receipt of claims-1.1-10")


def test_resolving_a_pattern_spares_other_versions_and_later_arrivals(shop, page):
    def fail(version, *numbers, minutes=5):
        runs = (order(f"bulk-{version}-{n}", minutes, letter=("stuck", "stuck")) for n in numbers)
        shop.send(*(span for spans in runs for span in spans), service="bulk", version=version)

    fail("1", 0)
    fail("2", *range(230))
    shop.open(page, "dead-letters", service="bulk", version="2")
    page.get_by_role("button", name="Resolve all 230").click()
    fail("2", "late", minutes=1)
    decide(page, "Resolve all", What_was_done="Rolled back", Your_name="Night shift")
    expect(page.get_by_role("status")).to_have_text("Resolved 230 dead letters.")
    expect(page.get_by_role("article")).to_contain_text(re.compile("Resolved by Night shift.*Rolled back"))
    left = shop.ask("/v1/dead-letters", service="bulk")["items"]
    assert {letter["run_id"] for letter in left} == {"bulk-1-0", "bulk-2-late"}


def test_an_approval_shows_its_exact_request_and_lets_the_agent_go_on(shop, page):
    def refund():
        with killcord.run("refund", id="refund-9"):
            params, approval = {"account": 12345678901234567891}, Approval("refunds over $500")
            return killcord.operation("pay", key="9", params=params, approval=approval, perform=lambda _: "P-9")

    assert isinstance(as_agent(refund).exception(timeout=30), ApprovalRequired)
    shop.open(page, "approvals")
    expect(region(page, "Request")).to_contain_text('"account": 12345678901234567891')
    page.get_by_role("button", name="Approve").click()
    decide(page, "Approve", Note="Checked the invoice", Your_name="Night shift")
    expect(page.get_by_text("Nothing awaits approval")).to_be_visible()
    assert as_agent(refund).result(timeout=30) == "P-9"
    page.get_by_role("link", name="Decided").click()
    cells = page.get_by_role("row").filter(has_text="Granted").get_by_role("cell")
    expect(cells).to_contain_text(["Night shift", "Granted", "Checked the invoice", "refund-9"])


def test_a_killed_run_is_topped_up(shop, page):
    def spend():
        with killcord.run("thrifty", id="thrifty", steps=0), killcord.call("gpt-4o", usd=0.01):
            pass

    assert isinstance(as_agent(spend).exception(timeout=30), killcord.BudgetExceeded)
    shop.open(page, "run", id="thrifty")
    expect(page.locator(".notice")).to_contain_text("Step budget exceeded")
    page.get_by_role("button", name="Top up").click()
    decide(page, "Top up", Steps="3", Your_name="Night shift")
    assert as_agent(spend).result(timeout=30) is None
    assert shop.sidecar.status("thrifty").limits.steps == 3


def test_markup_stays_text_on_every_page(shop, page):
    def markup(what):
        return f"<img src=x onerror=\"document.title='{what}'\"><u>{what}</u>"

    run_id, service = markup("run"), markup("service")
    spans = order(
        run_id,
        agent=markup("agent"),
        letter=(markup("reason"), markup("error")),
        attempts=[(markup("operation"), "unknown", None), ("reserve", "confirmed", markup("receipt"))],
    )
    odd = otlp.span({markup("key"): markup("value")}, parent=spans[1], name=markup("span"), base=minutes_ago(1))
    shop.send(*spans, odd, service=service, version=markup("version"))
    shop.until_in_history(run_id)

    def shows(*names):
        for name in names:
            expect(page.get_by_role("main")).to_contain_text(markup(name))
        expect(page.locator("main img, main u, dialog img, dialog u, #toast *")).to_have_count(0)
        assert page.title().endswith("killcord")

    shop.open(page, service=service)
    shows("service", "version", "agent")
    shop.open(page, "runs", service=service)
    shows("run", "service", "version")
    shop.open(page, "run", id=run_id)
    page.get_by_role("link", name=markup("span")).click()
    shows("span", "agent", "key", "value", "operation", "receipt")
    shop.open(page, "dead-letters", service=service)
    shows("reason", "error", "agent", "run")
    shop.open(page, "unknowns", service=service)
    page.get_by_role("button", name="It happened").click()
    shows("operation")
    decide(page, "Record receipt", Receipt="1", Where=markup("note"), Your_name=markup("name"))
    shop.open(page, "decided")
    shows("name", "note")


def test_a_long_run_is_shown_a_page_at_a_time_with_whole_totals(shop, page):
    base = minutes_ago(30)
    root = otlp.agent("crawler", {"killcord.run.id": "long"}, end=500, base=base)
    calls = [otlp.chat(90, 10, parent=root, name=f"call {n}", start=n + 1, end=n + 2, base=base) for n in range(400)]
    shop.send(root, *calls)
    shop.until_in_history("long")
    shop.open(page, "run", id="long")
    waterfall = region(page, "Waterfall")
    expect(waterfall.get_by_role("button", name="crawler").locator(".number")).to_contain_text(["400", "40,000"])
    expect(waterfall.locator("a.row")).to_have_count(300)
    page.get_by_role("link", name="Next page").click()
    expect(waterfall.locator("a.row .name")).to_have_text([f"call {n}" for n in range(299, 400)])
    waterfall.get_by_role("button", name="crawler").click()
    expect(waterfall.locator("a.row")).to_have_count(0)


def test_the_keyboard_is_enough_and_a_refresh_keeps_its_place(shop, page):
    shop.ask("/v1/runs", {"id": "keys", "name": "keys"})
    shop.open(page, "runs")
    kill = page.get_by_role("row").filter(has_text="keys").get_by_role("button", name="Kill")
    kill.wait_for()
    page.get_by_role("searchbox").fill("half typed")
    eventually(lambda: page.keyboard.press("Tab") or kill.evaluate("node => node === document.activeElement"))
    shop.ask("/v1/runs", {"id": "newer", "name": "newer"})
    expect(region(page, "Live")).to_contain_text("newer")
    expect(kill).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("half typed")

    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    expect(kill).to_be_focused()
    assert shop.sidecar.status("keys").state == "running"
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.type("Night shift\n")
    expect(page.get_by_role("status")).to_contain_text("Run 'keys' is killed")
    assert [shop.sidecar.status(run).state for run in ("keys", "newer")] == ["killed", "running"]

    shop.send(*order("plotted"))
    shop.open(page)
    page.get_by_role("group", name="Spend over time").press("ArrowLeft")
    expect(page.locator(".tip")).to_contain_text("$")


def test_no_page_is_wider_than_a_phone(shop, page):
    long = "unbroken" * 30
    shop.send(*order(long, agent=long, letter=(long, long), attempts=[("ship", "unknown", None)]), service=long)
    shop.until_in_history(long)
    page.set_viewport_size({"width": 360, "height": 740})
    for name, params in (("", {}), ("runs", {}), ("run", {"id": long}), ("dead-letters", {}), ("unknowns", {})):
        shop.open(page, name, **params)
        expect(page.get_by_role("main")).to_contain_text("unbroken")
        expect(page.locator("#app")).to_have_attribute("aria-busy", "false")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name


def test_a_dead_letter_shows_its_jobs_input_and_what_is_missing_from_it(shop, page):
    shop.ask("/v1/runs", {"id": "in-1", "name": "job", "service": "inputs", "input": '{"order": 17, "api_key": "k"}'})
    shop.ask("/v1/runs/end", {"run_id": "in-1", "error": "ValueError: no"})
    shop.open(page, "dead-letters", service="inputs")
    expect(region(page, "The job's input")).to_contain_text(re.compile(r'held a secret.*"order": 17', re.S))
