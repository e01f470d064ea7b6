"""Reports, comparisons and error pages, as a newcomer reads them in Chromium."""

import re
import subprocess

import pytest
from playwright.sync_api import expect

from stretchmap import example
from tests.service.access.services import KEYS, start_api
from tests.service.support import UNKNOWN, request, succeed, upload
from tests.service.web.actions import analyse, row
from tests.service.web.models import two_layers


@pytest.fixture
def digits(http):
    files = {"models": example.MODEL, "datasets": example.DATA}
    model, data = (
        http.post(f"/v1/{kind}?filename={file.name}", content=file.read_bytes()).json() for kind, file in files.items()
    )
    return succeed(http, request(model["id"], points={"dataset": data["id"], "limit": 40}))


def compared(page, http, old, new):
    keys = [succeed(http, each | {"points": {"normal": {"count": 30}}})["id"] for each in (new, old)]
    page.goto(f"/compare?id={keys[0]}&id={keys[1]}")


def test_a_report_opens_with_its_subject_and_explains_each_symbol_where_it_first_stands(page, digits):
    page.goto(f"/v1/analyses/{digits['id']}/artifacts/report.html")
    expect(page.locator("dd")).to_contain_text(["", "(40)", "from pixels (64 values) to logits (10)", "UTC"])
    blocks = page.locator("li, figcaption, th, h3 + .symbols, h3, .warning, summary").all_inner_texts()
    for symbol, words in {"λ": "Lyapunov exponent", "G": "G is the", "T": "T is the", "Γ": "Γ is the"}.items():
        at = next(at for at, text in enumerate(blocks) if re.search(rf"(?<!\w){symbol}(?!\w)", text))
        assert words in "".join(blocks[at : at + 2]), symbol


def test_a_click_on_a_sensitive_point_shows_its_input(page, http, digits):
    samples = http.get(f"/v1/analyses/{digits['id']}/samples").json()["items"]
    page.goto(f"/analyses/{digits['id']}")
    point = page.locator(".point").first
    expect(point.locator("img")).to_be_hidden()
    point.get_by_text(f"Row {max(samples, key=lambda each: each['ftle'])['index']}").click()
    expect(point.locator("img")).to_be_visible()
    assert point.locator("img").evaluate("image => image.naturalWidth") == 8


def test_nothing_is_wider_than_a_phone_and_plots_fill_it(page, digits):
    page.set_viewport_size({"width": 390, "height": 800})
    try:
        for path in ("/", "/docs", f"/compare?id={digits['id']}&id={digits['id']}", f"/analyses/{digits['id']}"):
            page.goto(path)
            assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
        plot = page.locator("figure img").first
        assert 360 < plot.bounding_box()["width"] <= 390
        plot.click()
        assert plot.bounding_box()["width"] > 600
    finally:
        page.set_viewport_size({"width": 1200, "height": 800})


def test_close_numbers_stay_apart_and_a_logarithm_changes_by_a_difference(page, http):
    compared(page, http, *(request(upload(http, "model", two_layers(gain))) for gain in (1, 1.00002)))
    expect(row(page, "spectrum.sigma_max.mean")).to_contain_text(["6 ±", "6.0001 ±", "%"])
    expect(row(page, "ftle.exponent.mean").last).to_have_text(re.compile(r"^\s*\+[\d.e-]+\s*$"))


def test_gains_are_paired_by_value_and_keep_their_errors(page, http):
    model = upload(http, "model", two_layers())
    compared(page, http, *(request(model, kind="gain_sweep", gains=gains) for gains in ([2, 1], [0.5, 1, 2])))
    expect(page.locator(".series thead th")).to_have_text(["#", "0.5", "1", "2"])
    expect(row(page, "gains.#.spectrum.sigma_max.mean")).to_contain_text(["→ 1.5 ± 0", "6 ± 0", "24 ± 0"])
    assert page.locator(".overlay").first.locator("g").evaluate_all("all => all.map(g => g.children.length)") == [3, 4]


def test_layers_are_paired_by_name(page, http):
    model = upload(http, "model", two_layers())
    whole = request(model, kind="depth_profile")
    hidden = succeed(http, whole)["result"]["layers"][0]["tensor"]
    compared(page, http, whole, whole | {"input": hidden})
    expect(page.locator(".series thead th")).to_contain_text(["#", "hidden", "y"])
    expect(row(page, "layers.#.spectrum.sigma_max.mean")).to_contain_text(["→ –", "→ 2 ± 0"])


def test_a_large_change_within_noise_is_said_not_to_count(page, http, digits):
    few = [request(digits["request"]["model"], seed=seed) for seed in (0, 1)]
    compared(page, http, *few)
    expect(page.locator(".findings").first).to_contain_text("Only such a change counts, whatever its size")
    expect(page.locator(".findings").first).to_contain_text(re.compile("The largest change in percent.*does not count"))


def test_any_baseline_is_found_and_two_models_are_offered_a_diff(page, http):
    needle = http.post("/v1/models?filename=Nädel_1%25.onnx", content=two_layers()).json()["id"]
    succeed(http, request(needle))
    other = upload(http, "model", two_layers(2))
    # Each has its own id, and none is computed.
    for seed in range(1, 22):
        http.post(f"/v1/analyses/{http.post('/v1/analyses', json=request(other, seed=seed)).json()['id']}/cancel")
    page.goto(f"/analyses/{succeed(http, request(other))['id']}")
    page.get_by_role("link", name="Compare with a baseline").click()
    page.get_by_label("Search").fill("nÄdel_1%")
    page.keyboard.press("Enter")
    expect(page.locator("#entries tbody tr")).to_have_count(1)
    page.get_by_role("link", name="Compare").click()
    page.get_by_role("link", name="Set up a diff").click()
    expect(page.locator("#baseline")).to_contain_text("onnx: x")
    diff = http.get(f"/v1/analyses/{analyse(page)}").json()
    assert (diff["request"]["baseline"], diff["result"]["output"]["relative_error"]["mean"]) == (
        needle,
        pytest.approx(1),
    )


def test_a_browser_gets_a_page_for_a_404_or_a_401_and_a_program_the_problem(page, http, service, digits, tmp_path):
    for path in ("/nothing", f"/v1/analyses/{UNKNOWN}"):
        assert page.goto(path).status == 404
        expect(page.get_by_role("link", name="Back to the analyses")).to_be_visible()
        for accepted in ("*/*", "text/html, image/gif, image/jpeg, */*; q=.2"):
            assert http.get(path, headers={"Accept": accepted}).json()["code"] == "not_found"
    with start_api(tmp_path, service.data_dir) as keyed:
        assert page.goto(f"{keyed.url}/v1/analyses/{digits['id']}/artifacts/report.html").status == 401
        page.get_by_label("API key").fill(KEYS["default"])
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("Audit report")


def test_each_call_in_the_docs_works_as_it_stands(page, service, tmp_path):
    # In a tenant of their own, since they delete the example.
    with start_api(tmp_path, service.data_dir) as keyed:
        page.goto(f"{keyed.url}/docs")
        calls = page.locator("section .call").all_inner_texts()
        assert len(calls) == page.locator("section.card").count() > 20
        # This API process has no broker of its own.
        calls = [call.replace(f"{keyed.url}/readyz", f"{service.url}/readyz") for call in calls]
        script = 'set -eo pipefail; curl() { command curl --fail-with-body "$@"; }\n' + "\n".join(calls)
        done = subprocess.run(
            ["bash", "-c", f"export STRETCHMAP_API_KEY={KEYS['ann']}\n{script}"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    assert '"passed":true' in done.stdout
    assert all("Stretchmap" in (tmp_path / name).read_text() for name in ("report.html", "comparison.html"))
