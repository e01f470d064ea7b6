"""One browser that two tenants use in turn."""

import pytest
from playwright.sync_api import expect

from tests.harness import PATIENCE
from tests.service.access.services import KEYS, caller, start_api
from tests.service.access.tls import Certificates, Nginx
from tests.service.support import linear_onnx, request, succeed, upload
from tests.service.web.actions import analyse, assert_plots_are_shown, choose


@pytest.fixture(scope="module")
def keyed(service, tmp_path_factory):
    with start_api(tmp_path_factory.mktemp("tenants"), service.data_dir) as running:
        yield running


def sign_in(page, url, name):
    page.goto(url)
    page.get_by_label("API key").fill(KEYS[name])
    page.keyboard.press("Enter")
    expect(page.locator("nav form")).to_contain_text(name)
    page.wait_for_load_state()


def sign_out(page):
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_back_shows_nothing_of_the_tenant_before(page, keyed):
    with caller(keyed, "ann") as ann:
        path = f"/v1/analyses/{succeed(ann, request(upload(ann, 'model', linear_onnx())))['id']}"
    visited = [path, f"{path}/artifacts/report.html", path.removeprefix("/v1")]
    sign_in(page, keyed.url, "ann")
    history = page.context.new_cdp_session(page)
    for each in visited:
        page.goto(keyed.url + each)
        assert "sigma_max" in page.content()
    page.goto(keyed.url)
    sign_out(page)
    sign_in(page, keyed.url, "bob")

    entries = {entry["url"]: entry["id"] for entry in history.send("Page.getNavigationHistory")["entries"]}
    for each in reversed(visited):
        # Playwright's own `go_back` waits for a load, which a page that was kept whole never has.
        history.send("Page.navigateToHistoryEntry", {"entryId": entries[keyed.url + each]})
        expect(page).to_have_url(keyed.url + each)
        expect(page.locator("body")).to_contain_text("not_found")


def test_a_tab_left_open_is_hidden_and_cannot_upload_into_the_next_tenant(page, keyed):
    sign_in(page, keyed.url, "ann")
    with page.context.new_page() as other, caller(keyed, "ann") as ann, caller(keyed, "bob") as bob:
        other.goto(keyed.url)
        sign_out(other)
        expect(page.locator("main")).to_be_hidden()
        sign_in(other, keyed.url, "bob")
        expect(page.locator("#stale")).to_be_visible()
        # As when the file dialog was already open.
        choose(page, "Model", "left-open.onnx", linear_onnx())
        expect(page.locator("#model .problem")).to_contain_text("signed in as bob")
        assert ["left-open" in http.get("/v1/models").text for http in (ann, bob)] == [False, False]

        sign_out(other)
        sign_in(other, keyed.url, "ann")
        expect(page.locator("main")).to_be_visible()
        choose(page, "Model", "left-open.onnx", linear_onnx())
        expect(page.locator("#model")).to_contain_text("onnx: x [n, 2]")
        assert ["left-open" in http.get("/v1/models").text for http in (ann, bob)] == [True, False]


def test_the_pages_work_through_nginx(browser, keyed, tmp_path):
    with (
        Nginx(Certificates(tmp_path), [keyed, keyed]) as nginx,
        browser.new_context(ignore_https_errors=True) as context,
    ):
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        sign_in(page, nginx.url, "ann")
        (cookie,) = context.cookies()
        assert cookie["secure"]
        choose(page, "Model", "mine.onnx", linear_onnx())
        analyse(page)
        assert_plots_are_shown(page)
        sign_out(page)
        context.add_cookies([cookie])
        page.reload()
        expect(page.get_by_label("API key")).to_be_visible()
