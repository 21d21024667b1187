"""Getting in, being kept out, and what shows when there is nothing to show."""

import re
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests
from playwright.sync_api import expect

from killcord.testing import Sidecar
from tests.command import killcord
from tests.sidecar.console.shop import Shop, order
from tests.support import eventually

pytestmark = pytest.mark.slow


def heading(page, name):
    return page.get_by_role("heading", name=name, exact=True)


def test_the_link_signs_in_and_leaves_the_token_in_no_address_cookie_or_lasting_store(shop, page):
    token, asked = shop.sidecar.operator_token, []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(killcord("console", "--no-open", "--data", shop.sidecar.data).stdout.strip())
    expect(heading(page, "Overview")).to_be_visible()
    page.reload()
    expect(heading(page, "Waiting for the first run")).to_be_visible()
    assert token not in f"{page.url} {asked[1:]} {page.context.storage_state()}"
    assert page.context.cookies() == []

    other = page.context.new_page()
    other.goto(f"{shop.sidecar.url}/#/runs")
    expect(heading(other, "No run has finished yet")).to_be_visible()
    other.get_by_role("button", name="Sign out").click()
    for tab in (page, other):
        expect(heading(tab, "Sign in as an operator")).to_be_visible()


def test_a_wrong_token_is_refused_and_the_right_one_keeps_the_page_that_was_asked_for(shop, page):
    page.goto(f"{shop.sidecar.url}/#/approvals")
    for wrong in ("guess", "clé ☃"):
        page.get_by_label("token").fill(wrong)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("refused that token")
    page.get_by_label("token").fill(shop.sidecar.operator_token)
    page.keyboard.press("Enter")
    expect(heading(page, "Nothing awaits approval")).to_be_visible()


def test_each_empty_page_says_so(shop, page):
    for name, params, says in (
        ("dead-letters", {}, "No open dead letters"),
        ("dead-letters", {"version": "9"}, "No open dead letter matches"),
        ("unknowns", {}, "Not measured"),
        ("decided", {}, "Nobody has decided anything yet"),
        ("runs", {"search": "nothing"}, "No run matches"),
        ("run", {"id": "nobody"}, "No such run"),
        ("run", {}, "No such run"),
        ("constructor", {}, "There is no such page"),
    ):
        shop.open(page, name, **params)
        expect(heading(page, says)).to_be_visible()


def test_an_outage_is_announced_and_the_page_recovers_by_itself(page, tmp_path):
    env = {"KILLCORD_TOKEN": "for-agents", "KILLCORD_OPERATOR_TOKEN": "a+b/c=&d%20"}
    with Sidecar(tmp_path / "data", env=env) as sidecar:
        page.goto(f"{sidecar.url}/#token=for-agents")
        expect(page.get_by_role("alert")).to_contain_text("refused that token")
        page.goto(killcord("console", "--no-open", "--url", sidecar.url, env=env).stdout.strip())
        Shop(sidecar).ask("/v1/runs", {"id": "steady", "name": "steady"})
        page.get_by_role("link", name="Runs").click()
        expect(page.get_by_role("link", name="steady")).to_be_visible()
        sidecar.kill()
        expect(page.get_by_role("alert")).to_contain_text("The sidecar does not answer. What you see is from before")
        expect(page.get_by_role("link", name="steady")).to_be_visible()
        sidecar.start()
        expect(page.locator(".outage")).to_be_empty()


def test_runs_can_be_killed_while_history_cannot_be_read(page, tmp_path):
    with Sidecar(tmp_path / "data") as sidecar:
        shop = Shop(sidecar)
        shop.send(*order("kept"))
        shop.until_in_history("kept")
        shop.ask("/v1/runs", {"id": "live", "name": "live"})
        # The sidecar sets a damaged file aside in a few seconds, so it is written again and again.
        day = next((sidecar.data / "history/runs").iterdir())
        shop.open(page, "runs")
        eventually(
            lambda: (
                (day / "ff-1-1-0.parquet").write_bytes(b"no Parquet")
                and page.get_by_text("History cannot be read").count()
            )
        )
        expect(page.get_by_role("button", name="Kill")).to_be_enabled()


def test_the_files_are_public_and_cannot_be_framed(shop):
    index = requests.get(shop.sidecar.url)
    assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(index.headers["Content-Security-Policy"].split("; "))
    folder = shop.sidecar.url + "/" + re.search(r"console/\w+", index.text)[0]
    assert (index.headers["Cache-Control"], requests.get(f"{folder}/main.js").status_code) == ("no-cache", 200)
    for name in ("routes.py", "..%2Froutes.py", "static"):
        assert requests.get(f"{folder}/{name}").status_code == 404


def test_the_command_keeps_the_token_off_the_browsers_command_line(shop, page, tmp_path, monkeypatch):
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/arguments\n')
    browser.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(browser))
    command = [sys.executable, "-m", "killcord.sidecar", "console", "--data", shop.sidecar.data]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as console:
        assert "Opening" in console.stderr.readline()
        console.send_signal(signal.SIGSTOP)
        try:
            given = (tmp_path / "arguments").read_text().strip()
            file = Path(urlsplit(given).path)
            assert shop.sidecar.operator_token not in given and file.stat().st_mode & 0o077 == 0
            page.goto(given, wait_until="commit")
            expect(heading(page, "Overview")).to_be_visible()
        finally:
            console.send_signal(signal.SIGCONT)
            console.send_signal(signal.SIGINT)
    assert not file.exists()


def test_the_command_says_when_it_has_no_token(shop, tmp_path):
    result = killcord("console", "--data", tmp_path, "--url", shop.sidecar.url)
    assert (result.returncode, result.stdout) == (1, "") and "operator's token" in result.stderr


def test_each_address_in_the_manual_shows_its_page(page, tmp_path):
    manual = (Path(__file__).parents[3] / "docs/console.md").read_text()
    addresses = re.findall(r"^\| `(/#/.*)` \| (.*) \|$", manual, re.MULTILINE)
    assert addresses
    policy = "budgets: [{name: daily, per: tenant, window: day, limits: {usd: 10}}]"
    with Sidecar(tmp_path / "data", policy=policy) as sidecar:
        Shop(sidecar).open(page)
        for address, shows in addresses:
            page.goto(sidecar.url + address)
            expect(page.locator("main :is(h1, [aria-current], .empty code)").filter(has_text=shows)).to_be_visible()
            expect(page.locator("#app")).to_have_attribute("aria-busy", "false")
            expect(page.get_by_text("could not be loaded")).to_have_count(0)
