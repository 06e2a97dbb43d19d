"""The dashboard, in Chromium. With SCREENSHOT=FILE, it also takes the README's picture."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness.server import Server, wait_for

KEY = "a key"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server():
    flags = "--engine", "sim", "--profile", "a10-7b", "--instances", 4, "--unit-size", 2
    with Server(*flags, "--admin-key", KEY, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    program = next(filter(None, map(shutil.which, names)))
    with sync_playwright() as playwright:
        nowhere_else = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[nowhere_else])


@pytest.fixture
def page(server, browser):
    page, urls, errors = browser.new_page(viewport={"width": 1280, "height": 800}), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", errors.append)
    page.on(
        "console", lambda said: "Content Security Policy" in said.text and errors.append(said.text)
    )
    page.goto(f"{server.url}/dashboard")
    expect(page.get_by_role("alert")).to_contain_text("--admin-key")
    expect(page.locator(".instance")).to_have_count(0)
    page.get_by_label("Admin key").fill(KEY)
    page.get_by_role("button", name="Connect").click()
    expect(page.locator(".unit")).to_have_count(2)
    yield page
    page.close()
    assert errors == []
    assert all(url.startswith(server.url) for url in urls)


@pytest.fixture(scope="module")
def streams(server):
    body = {"max_tokens": 4000, "ignore_eos": True}
    prompts = [[5] * 320 + [n] * (130 * n) for n in range(1, 10)]
    return [server.stream(prompt=prompt, **body).until(2) for prompt in prompts]


def pill(page, stream, instance):
    return page.locator(f'[data-instance="{instance}"] .pill[title="{stream.id}"]')


def test_a_request_is_seen_to_migrate_at_the_press_of_a_button(server, streams, page):
    stream = streams[4]
    source = stream.summary["instance"]
    to = next(id for id in reversed(server.instances()) if id != source)
    pill(page, stream, source).click()
    expect(page.locator("#chosen")).to_contain_text(stream.id)
    for n in range(40 if "SCREENSHOT" in os.environ else 3):
        server.complete(prompt=[5] * 320 + [n] * (50 + n * 37 % 300), max_tokens=10)
    page.locator("#destination").select_option(to)
    page.get_by_role("button", name="Migrate", exact=True).click()
    expect(pill(page, stream, to)).to_be_visible()
    expect(page.locator("#arrows text")).to_contain_text("moved: kept 100% of its memory, paused")
    expect(page.locator("#moves li")).to_contain_text([f"{source} → {to} as an operator asked"])
    expect(page.locator(".lane b")).to_have_text([source, to])
    for chart in "Requests", "First token", "Each later token", "Prompt hit rate":
        expect(page.get_by_role("img", name=chart).locator("path").first).not_to_have_attribute(
            "d", ""
        )
    if file := os.environ.get("SCREENSHOT"):
        page.wait_for_timeout(1500)
        page.screenshot(path=file, full_page=True)

    page.get_by_role("button", name="Move an answer now").click()
    expect(page.locator(".lane")).to_have_count(3)


def test_a_unit_is_drained_only_once_that_is_confirmed(server, streams, page):
    first, *_ = before = list(server.instances())
    button = page.locator(f'[data-instance="{first}"]').get_by_role("button", name="Drain")
    button.click()  # Playwright dismisses a dialog that nobody handles.
    assert list(server.instances()) == before
    page.on("dialog", lambda dialog: dialog.accept())
    button.click()
    expect(page.locator("#moves")).to_contain_text("as its instance was drained")
    expect(page.locator(f'[data-instance="{first}"]')).to_have_count(0)
    wait_for(lambda: len(server.instances()) == 4)
    expect(page.locator(".instance.ready")).to_have_count(4)
    assert [stream.error for stream in streams] == [None] * 9


def test_an_instance_that_recomputes_says_why(page):
    def with_a_reason(route):
        cluster = route.fetch().json()
        cluster["instances"][0]["recompute_reason"] = "its self-test failed"
        route.fulfill(json=cluster)

    page.route("**/admin/instances", with_a_reason)
    said = page.locator(".instance").get_by_text("recomputes")
    expect(said).to_have_text(["It recomputes a request that moves, as its self-test failed."])
    page.unroute_all(behavior="ignoreErrors")


def test_it_fits_a_phone_and_says_when_the_server_is_gone(server, streams, page):
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.locator("html").evaluate("root => root.scrollWidth") <= 375
    server.process.kill()
    expect(page.get_by_role("alert")).to_have_text("The server isn't answering.")
