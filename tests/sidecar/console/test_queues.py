"""The queues and the log of decisions, in a real browser."""

import re
import shlex

import pytest
from playwright.sync_api import expect

import killcord
from tests import command
from tests.sidecar.console.shop import as_agent, order, region

pytestmark = pytest.mark.slow


def approvals(shop, service, many=1):
    shop.ask("/v1/runs", {"id": service, "name": "job", "service": service})
    claim = {"run_id": service, "attempt": "first", "name": "pay", "approval": {"scope": "refunds"}}
    return [shop.ask("/v1/operations/claim", claim | {"key": f"{service}-{n}!"})["approval"] for n in range(many)]


def unknowns(shop, service, many=1):
    runs = [f"{service}-{n}!" for n in range(many)]
    spans = (order(run, 9 - n / 100, attempts=[("ship", "unknown", None)]) for n, run in enumerate(runs))
    shop.send(*(span for each in spans for span in each), service=service)
    return [f"{run}/ship" for run in runs]


def deny(shop, id, note="Too dear"):
    shop.ask("/v1/approvals/decide", {"id": id, "grant": False, "by": "Eli", "note": note})


def not_done(shop, id, note="Too dear"):
    shop.ask("/v1/operations/settle", {"id": id, "not_done": True, "by": "Eli", "note": note})


QUEUES = pytest.mark.parametrize(
    ("name", "fill", "answer", "button", "verdict"),
    [
        ("approvals", approvals, deny, "Approve", "Denied by Eli"),
        ("unknowns", unknowns, not_done, "It did not happen", "Eli decided that it did not happen"),
    ],
    ids=["approvals", "unknowns"],
)


def entries(page):
    return page.locator(".entries li")


@QUEUES
def test_what_is_open_or_linked_stays_on_show_with_its_decision(shop, page, name, fill, answer, button, verdict):
    ids, shown = fill(shop, name, 51), page.get_by_role("article")
    shop.open(page, name, service=name)
    expect(shown).to_contain_text(f"{name}-0!")
    page.get_by_role("link", name="Next page").click()
    expect(shown).to_contain_text(f"{name}-50!")
    shop.open(page, name, id=ids[50])
    expect(shown).to_contain_text(f"{name}-50!")
    expect(shown.get_by_role("button", name=button)).to_be_visible()

    shop.open(page, name, service=name)
    page.get_by_role("link", name="Next page").click()
    expect(entries(page)).to_have_count(1)
    page.mouse.move(0, 0)
    answer(shop, ids[50])
    # That emptied the last page.
    expect(entries(page)).to_have_count(50)
    for _ in ("as it was left", "from its link"):
        expect(shown).to_contain_text(re.compile(f"{verdict}.*Too dear.*{name}-50!"))
        expect(shown.get_by_role("button", name=button)).to_have_count(0)
        shop.open(page, name, id=ids[50])

    shop.open(page, name, service="nobody")
    expect(page.get_by_role("main")).to_contain_text(re.compile(r"(matches|Not measured.*)Outside this filter: \d\d"))
    page.get_by_role("link", name="Show all").click()
    expect(entries(page)).to_have_count(50)
    shop.open(page, name, id="forgotten", after="no cursor")
    expect(page.get_by_role("heading", name="No such")).to_be_visible()
    expect(entries(page)).to_have_count(50)
    expect(shown).to_have_count(0)


def test_an_entry_stays_under_the_pointer_while_those_above_it_are_decided(shop, page):
    first, _, _ = approvals(shop, "still", 3)
    shop.open(page, "approvals", service="still")
    expect(page.get_by_role("article")).to_contain_text("still-0!")
    expect(page.locator("#app")).to_have_attribute("aria-busy", "false")
    entries(page).nth(1).hover()
    deny(shop, first)
    expect(entries(page).first).to_have_attribute("data-gone", "")
    page.mouse.down(), page.mouse.up()
    expect(page.get_by_role("article")).to_contain_text("still-1!")


def test_a_button_keeps_its_approval_when_that_is_decided_under_the_pointer(shop, page):
    first, second = approvals(shop, "aimed", 2)
    shop.open(page, "approvals", service="aimed")
    approve = page.get_by_role("button", name="Approve")
    approve.wait_for()
    expect(page.locator("#app")).to_have_attribute("aria-busy", "false")
    approve.hover()
    deny(shop, first)
    expect(page.get_by_role("article")).to_contain_text("Denied by Eli")
    page.mouse.down(), page.mouse.up()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("aimed-0!.*already denied by Eli"))
    assert shop.ask(f"/v1/approvals/{second}")["state"] == "pending"


def test_every_letter_of_a_pattern_can_be_reached_and_has_a_link_of_its_own(shop, page):
    runs = [f"many-{n}" for n in range(17)]
    spans = (order(run, 1 + n / 100, letter=("stuck", "stuck")) for n, run in enumerate(runs))
    shop.send(*(span for each in spans for span in each), service="many")
    shop.open(page, "dead-letters", service="many")
    listed = region(page, "With this pattern").locator("tbody a")
    expect(listed).to_have_text(runs[:10])
    page.get_by_role("link", name="Older").click()
    expect(listed).to_have_text(runs[10:])
    listed.last.click()
    expect(region(page, "Input")).to_contain_text("the receipt of many-16")

    oldest = shop.ask("/v1/dead-letters", run_id="many-16")["items"][0]["id"]
    shop.open(page, "dead-letters", id=oldest)
    expect(page.get_by_role("button", name="Resolve all 17")).to_be_visible()
    shop.ask("/v1/dead-letters/resolve", {"ids": [oldest], "by": "Eli", "note": "Sent by post"})
    expect(page.get_by_role("article")).to_contain_text(re.compile("Resolved by Eli.*Sent by post.*many-16"))


def test_a_letter_links_to_its_approval(shop, page):
    (approval,) = approvals(shop, "asks")
    error = f"ApprovalRequired: Operation 'pay' waits for an operator to run `killcord approve {approval}`."
    shop.ask("/v1/runs/end", {"run_id": "asks", "error": error})
    deny(shop, approval)
    shop.open(page, "dead-letters", service="asks")
    region(page, "What it stopped for").get_by_role("link", name="Pay approval denied").click()
    expect(page).to_have_url(re.compile(f"approvals[?]id={approval}$"))
    expect(page.get_by_role("article")).to_contain_text("Denied by Eli")


def test_a_letter_links_to_its_unknown_outcome_and_gives_a_command_that_re_drives_it(shop, page, monkeypatch, tmp_path):
    def lose(_):
        raise TimeoutError

    def ship():
        with killcord.run("ship", id="it's lost", input={"order": 7}):
            killcord.operation("label", key="7", perform=lose)

    monkeypatch.setenv("KILLCORD_URL", shop.sidecar.url)
    unknown = as_agent(ship).exception(timeout=30)
    (letter,) = shop.ask("/v1/dead-letters", run_id="it's lost")["items"]
    shop.open(page, "dead-letters", id=letter["id"])
    given = region(page, "To run it again").locator("pre").inner_text().replace("MODULE:FUNCTION", "jobs:again")
    region(page, "What it stopped for").get_by_role("link", name="Label awaiting confirmation").click()
    expect(page.get_by_role("article")).to_contain_text(unknown.operation_id)
    expect(page.get_by_role("button", name="It happened")).to_be_visible()

    (tmp_path / "jobs.py").write_text("def again(order):\n    print('got', order)\n")
    monkeypatch.chdir(tmp_path)
    result = command.killcord(*shlex.split(given)[1:], "--data", shop.sidecar.data, "--url", shop.sidecar.url)
    assert "got {'order': 7}" in result.stderr


def test_decided_is_a_log_whose_rows_never_change(shop, page):
    shop.ask("/v1/runs", {"id": "logged", "name": "job"})
    shop.ask("/v1/runs/kill", {"run_id": "logged", "by": "SRE: Dana", "note": "It loops"})
    (operation,) = unknowns(shop, "logged")
    not_done(shop, operation)
    shop.open(page, "decided")
    rows = page.locator("tbody tr").filter(has_text="logged")
    expect(rows.locator("[data-title=Who]")).to_have_text(["Eli", "SRE: Dana"])
    before = rows.all_text_contents()

    corrects = shop.ask("/v1/operations", id=operation)["correctable"]
    shop.ask("/v1/operations/settle", {"id": operation, "receipt": "L-1", "corrects": corrects, "by": "Fay"})
    shop.ask("/v1/runs/top-up", {"id": "more", "run_id": "logged", "by": "Gus"})
    expect(rows.locator("[data-title=Decision]")).to_have_text(["Topped up", "Settled", "Settled", "Killed"])
    assert rows.all_text_contents()[2:] == before
    rows.nth(2).get_by_role("link", name="Operation").click()
    expect(page.get_by_role("article")).to_contain_text("Fay decided that it happened, with receipt L-1")


@pytest.mark.parametrize("width", [360, 1360])
def test_long_notes_fit_the_window(shop, page, width):
    name, note = f"long-{width}", "n" * 4000
    (approval,), (operation,) = approvals(shop, name), unknowns(shop, name)
    deny(shop, approval, note), not_done(shop, operation, note)
    shop.ask("/v1/freezes", {"service": name, "note": note, "by": "b" * 200})
    (letter,) = shop.ask("/v1/dead-letters", run_id=name)["items"]
    shop.ask("/v1/dead-letters/resolve", {"ids": [letter["id"]], "note": note})
    page.set_viewport_size({"width": width, "height": 740})
    ids = {"approvals": approval, "unknowns": operation, "dead-letters": letter["id"], "decided": "", "freezes": ""}
    for queue, id in ids.items():
        shop.open(page, queue, id=id)
        expect(page.locator(".page")).to_contain_text(note)
        expect(page.locator("#app")).to_have_attribute("aria-busy", "false")
        wide = "all => all.filter(node => node.scrollWidth > node.clientWidth).length"
        assert page.locator("html, .scroll").evaluate_all(wide) == 0, queue
    shop.ask("/v1/freezes/lift", {"service": name})
