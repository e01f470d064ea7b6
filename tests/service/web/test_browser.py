"""The pages, used in Chromium as a person would use them."""

import re

from playwright.sync_api import expect

from tests.service.access.services import KEYS, start_api
from tests.service.support import endless_model, request, succeed, upload
from tests.service.web.actions import analyse, assert_plots_are_shown, choose, control, drop, row
from tests.service.web.models import MARKUP, two_layers


def test_from_files_to_a_report_and_a_comparison(page, http, tmp_path):
    page.goto("/")
    (tmp_path / f"{MARKUP}.onnx").write_bytes(two_layers())
    drop(page, "Model", tmp_path / f"{MARKUP}.onnx")
    choose(page, "Data", f"{MARKUP}.csv", b"a,b,<i id=injected>\n1,2,cat\n3,4,dog\n5,7,cat\n")
    expect(page.locator("#dataset")).to_contain_text("3 rows")
    control(page, "To tensor").select_option(f"hidden{MARKUP}")
    control(page, "Labels").select_option("<i id=injected>")
    expect(page.locator("#injected")).to_have_count(0)
    first = analyse(page)

    expect(page.get_by_role("heading", level=1)).to_have_text(f"Audit: {MARKUP}.onnx on {MARKUP}.csv")
    expect(row(page, "spectrum.sigma_max.mean").first).to_have_text("3 ± 0")
    expect(row(page, "map.output")).to_have_text(f"hidden{MARKUP}")
    expect(page.locator("#injected")).to_have_count(0)
    assert_plots_are_shown(page)

    page.get_by_role("link", name="Edit and run again").click()
    expect(control(page, "To tensor")).to_have_value(f"hidden{MARKUP}")
    control(page, "To tensor").select_option("")
    second = analyse(page)
    old, new = (http.get(f"/v1/analyses/{key}").json()["request"] for key in (first, second))
    assert new == old | {"output": None}

    page.goto("/")
    expect(page.get_by_role("button", name="Compare")).to_be_disabled()
    for key in (first, second):
        page.get_by_label(f"Compare {key[:8]}").check()
    expect(page.locator("#injected")).to_have_count(0)
    page.get_by_role("button", name="Compare").click()
    expect(row(page, "spectrum.sigma_max.mean")).to_have_text(["3 ± 0", "6 ± 0", "+100%"])
    expect(page.locator("#clearest")).to_contain_text("spectrum.sigma_max.mean")
    expect(page.locator("#clearest")).not_to_contain_text("anisotropy")
    expect(page.locator("main")).to_contain_text("measured different things")
    expect(page.locator("#injected")).to_have_count(0)
    assert_plots_are_shown(page)

    page.goto(f"/analyses/{first}")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Analyse a model")
    assert http.get(f"/v1/analyses/{first}").status_code == 404


def test_a_running_analysis_is_followed_and_canceled(page, http):
    path = http.post("/v1/analyses", json=request(upload(http, "model", endless_model()))).headers["location"]
    try:
        page.goto(path.removeprefix("/v1"))
        expect(page.locator("#count")).to_have_text(re.compile(r"0 of 2 points done|Loading"))
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_role("link", name="Edit and run again")).to_be_visible()
        expect(page.locator("#status")).to_have_text("canceled")
    finally:
        http.post(f"{path}/cancel")


def test_a_link_leads_through_signing_in_to_its_report(page, http, service, tmp_path):
    key = succeed(http, request(upload(http, "model", two_layers())))["id"]
    with start_api(tmp_path, service.data_dir) as keyed:
        page.goto(f"{keyed.url}/analyses/{key}")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("no such key")
        page.get_by_label("API key").fill(KEYS["default"])
        page.keyboard.press("Enter")
        expect(page.locator("#status")).to_have_text("succeeded")
        assert_plots_are_shown(page)

        page.get_by_role("link", name="Analyses").click()
        choose(page, "Model", "mine.onnx", two_layers())
        expect(page.locator("#model")).to_contain_text("onnx: x [n, 2]")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("API key")).to_be_visible()


def test_saved_reports_need_nothing_else(page, http, tmp_path):
    old, new = (succeed(http, request(upload(http, "model", two_layers(gain))))["id"] for gain in (1, 3))
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    for path, expected in [("artifacts/report.html", "18"), (f"comparison?baseline={old}", "+200%")]:
        file = tmp_path / f"{path[:3]}.html"
        file.write_bytes(http.get(f"/v1/analyses/{new}/{path}").content)
        page.goto(file.as_uri())
        assert_plots_are_shown(page)
        assert expected in row(page, "spectrum.sigma_max.mean").all_inner_texts()
        expect(page.locator("#injected")).to_have_count(0)
        assert "measured different things" not in page.content()
        assert [url for url in asked if not url.startswith("data:")] == [file.as_uri()]
        asked.clear()


def test_the_docs_describe_every_route_and_link_only_to_what_they_have(page, http):
    page.goto("/docs")
    text = page.inner_text("main")
    for path, item in http.get("/openapi.json").json()["paths"].items():
        assert all(f"{method.upper()} {path}" in text for method in item)
    assert "The average of s_2..s_r that anisotropy divides s_1 by." in text
    targets = page.locator("[id]").evaluate_all("all => all.map(each => '#' + each.id)")
    links = page.locator("a[href^='#']").evaluate_all("all => all.map(each => each.getAttribute('href'))")
    assert "#schema-GeometryRequest" in links
    assert set(links) <= set(targets)
