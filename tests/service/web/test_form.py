"""The form offers every kind, and never loses or replaces what the user gave."""

import io
import json

import numpy as np
import onnx
import pytest
import torch
from playwright.sync_api import expect

from stretchmap import example
from stretchmap_core.spec.catalog import KINDS
from tests.service.support import request, succeed, upload
from tests.service.web.actions import analyse, choose, control, refused, sent
from tests.service.web.models import two_layers

TABLE = b"a,site,b,y\n1,north,2,0\n3,south,4.5,1\n5,north,7,0\n"


@pytest.fixture
def form(page):
    """With a model of two inputs, and the table."""
    page.goto("/")
    choose(page, "Model", "m.onnx", two_layers())
    choose(page, "Data", "t.csv", TABLE)
    expect(page.locator("#model")).to_contain_text("onnx: x")
    expect(page.locator("#dataset")).to_contain_text("3 rows")
    page.get_by_text("More options").click()
    return page


def test_every_kind_is_offered_with_its_question_and_a_control_for_each_field(page):
    page.goto("/")
    page.get_by_text("More options").click()
    for kind in KINDS.values():
        control(page, "Analysis").select_option(label=kind.title)
        expect(page.locator("#question")).to_have_text(kind.question)
        shown = page.locator("#new :is([name], .drop):visible").evaluate_all("all => all.map(it => it.name || it.id)")
        # The rest show once there is data.
        apart = {"kind", "points", "labels", "groups"} | ({"preprocess"} if "dataset" not in shown else set())
        assert kind.request.model_fields.keys() - apart <= {name.partition(".")[0] for name in shown}


def test_paths_on_a_table_with_labels_and_from_typed_starts_need_no_json(form, http):
    control(form, "Analysis").select_option(label="Geodesic")
    control(form, "Labels").select_option("y")
    control(form, "Pairs").fill("0, 1 to 1, 1")
    path = http.get(f"/v1/analyses/{analyse(form)}").json()["result"]["paths"][0]
    assert path["geodesic"]["length"] == pytest.approx(6)

    form.go_back()
    control(form, "Analysis").select_option(label="Exp map")
    refused(form).to_contain_text("Starts: It needs a value")
    control(form, "Starts").fill("0 1; 2 3")
    control(form, "Velocities").fill("1, 0; 0, 0.5")
    analyse(form)
    expect(form.locator(".findings")).to_contain_text("Path 1 ends at (2, 3.5).")


def test_checkpoints_are_dropped_together_and_matrices_are_typed(page, http):
    page.goto("/")
    control(page, "Analysis").select_option(label="Linear network geodesic")
    page.get_by_label("Start matrix").fill("1, 0; 0, 1")
    page.get_by_label("End matrix").fill("4, 0; 0, 1")
    files = [{"name": f"step{at}.onnx", "mimeType": "a/b", "buffer": two_layers(at)} for at in (10, 2, 1)]
    page.get_by_label("Checkpoints in between files").set_input_files(files)
    expect(page.locator("#via li")).to_contain_text(["step1.", "step2.", "step10."])
    page.get_by_label("remove step2.onnx").click()
    page.get_by_label("move up step10.onnx").click()
    analysis = http.get(f"/v1/analyses/{analyse(page)}").json()
    assert [analysis["file_names"][each["model"]] for each in analysis["request"]["via"]] == [
        "step10.onnx",
        "step1.onnx",
    ]
    assert analysis["result"]["length"] == pytest.approx(2**0.5)


def test_a_table_shows_its_rows_and_its_columns_are_chosen(form, http):
    expect(form.locator("#preview tbody tr").nth(1).locator("td")).to_have_text(["3", "south", "4.5", "1"])
    control(form, "Groups").select_option("site")
    form.get_by_label("Feature y").uncheck()
    form.get_by_label("Feature a", exact=True).uncheck()
    form.get_by_label("Feature a", exact=True).check()
    assert sent(form)["points"]["columns"] == ["a", "b"]
    control(form, "Feature columns").fill("b, a")
    control(form, "Labels").select_option("y")
    expect(form.locator("#preview th small")).to_have_text(["feature", "groups", "feature", "labels"])
    analysis = http.get(f"/v1/analyses/{analyse(form)}").json()
    assert analysis["request"]["points"]["columns"] == ["b", "a"]
    assert [group["value"] for group in analysis["result"]["groups"]] == ["north", "south"]


def test_what_is_typed_into_the_request_outlasts_every_other_change(form):
    editor, typed = form.locator("#request"), sent(form) | {"seed": 2**62 + 1, "misspelt": 1}
    typed["points"]["columns"] = [2, "a"]
    editor.fill(json.dumps(typed))
    control(form, "Precision").select_option("float64")
    typed["precision"] = "float64"
    assert sent(form) == typed

    # Another source of points, another kind and other data, and back again.
    control(form, "Points").select_option("grid")
    assert sent(form)["points"] == {"grid": {"dataset": typed["points"]["dataset"], "columns": [2, "a"]}}
    control(form, "Points").select_option("dataset")
    control(form, "Steps").fill("3")
    control(form, "Analysis").select_option(label="Exp map")
    assert not sent(form).keys() & {"points", "steps"}
    control(form, "Analysis").select_option(label="Audit")
    typed["steps"] = 3
    assert sent(form) == typed
    choose(form, "Data", "more.csv", TABLE + b"6,north,8,1\n")
    expect(form.locator("#dataset")).to_contain_text("4 rows")
    assert sent(form)["points"]["columns"] == [2, "a"]

    # Half-typed text is not replaced either. The change waits for it.
    editor.fill(half := json.dumps(typed)[:-1])
    control(form, "Depth").fill("7")
    expect(form.get_by_role("alert")).to_contain_text("not valid JSON")
    expect(editor).to_have_value(half)
    editor.fill(half + "}")
    assert sent(form) == typed | {"depth": 7}


def test_the_first_click_after_typing_the_request_counts(form):
    # It changes which controls are shown, and so where the button is.
    form.locator("#request").fill(json.dumps(request(sent(form)["model"], kind="gain_sweep", gains=[1])))
    analyse(form)


def test_back_finds_the_form_as_it_was(form):
    control(form, "Labels").select_option("y")
    control(form, "Multiply by").fill("1/4")
    before = sent(form)
    form.get_by_role("link", name="API").click()
    form.go_back()
    expect(form.locator("#dataset")).to_contain_text("3 rows")
    expect(control(form, "Labels")).to_have_value("y")
    assert sent(form) == before


def test_a_refused_dataset_is_not_replaced_by_random_points(form):
    choose(form, "Data", "empty.csv", b"")
    expect(form.locator("#dataset .problem")).to_contain_text("empty")
    refused(form).to_contain_text("“Data” were refused")
    choose(form, "Data", "t.csv", TABLE)
    expect(form.locator("#dataset")).to_contain_text("3 rows")
    expect(form.locator(".problem:visible")).to_have_count(0)


def test_a_comma_is_read_as_it_is_meant_or_refused(form):
    for label, text in {
        "Multiply by": "0,5",
        "First rows only": "1,000",
        "Then subtract": "0.5,1",
        "Crop": "2,3",
    }.items():
        control(form, label).fill(text)
    assert sent(form)["preprocess"] == {"scale": 0.5, "mean": [0.5, 1], "crop": [2, 3]}
    assert sent(form)["points"]["limit"] == 1000
    control(form, "Then subtract").fill("0,5")
    refused(form).to_contain_text("Write 0.5 for one, or 0, 5 for two")
    control(form, "Then subtract").fill("0, 5")
    expect(form.get_by_role("alert")).to_be_hidden()
    control(form, "Multiply by").fill("1,000")
    refused(form).to_contain_text("two ways")


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_and_its_weights_are_joined_when_dropped_in_turn(page, tmp_path, order):
    options = {"save_as_external_data": True, "location": "m.onnx.data", "size_threshold": 0}
    onnx.save(onnx.load_from_string(two_layers(order + 2)), tmp_path / "m.onnx", **options)
    first, second = ["m.onnx", "m.onnx.data"][::order]
    page.goto("/")
    choose(page, "Model", first, (tmp_path / first).read_bytes())
    expect(page.locator("#model .problem")).to_be_visible()
    choose(page, "Model", second, (tmp_path / second).read_bytes())
    expect(page.locator("#model")).to_contain_text("onnx: x")


def test_each_wrong_file_gets_its_own_remedy(page):
    torch.save({"weight": torch.ones(2)}, weights := io.BytesIO())
    np.savez(arrays := io.BytesIO(), x=np.ones((3, 5)))
    page.goto("/")
    for title, content, words in [
        ("Model", example.MODEL.read_bytes()[:3000], "cut short or damaged. Copy or export it again"),
        ("Model", TABLE, "give it as the dataset"),
        ("Model", arrays.getvalue(), "Upload it as a dataset"),
        ("Data", two_layers(), "Upload it as the model"),
        ("Data", arrays.getvalue()[:100], "cut short or damaged. Copy or save it again"),
        ("Model", weights.getvalue(), "state dict"),
    ]:
        choose(page, title, "file.pt", content)
        expect(page.locator(f"#{'model' if title == 'Model' else 'dataset'} .problem")).to_contain_text(words)
    assert "\n    torch.export.save(" in page.inner_text("#model .problem")

    page.get_by_role("button", name="Load the example").click()
    expect(page.locator("#dataset")).to_contain_text("450 rows")
    choose(page, "Data", "narrow.npz", arrays.getvalue())
    expect(page.locator("#dataset")).to_contain_text("3 rows")
    analyse(page, "failed")
    expect(page.get_by_role("alert")).to_contain_text("Give data with 64 values in each row")


def test_editing_one_field_of_an_earlier_request_keeps_the_others(page, http):
    model, data = upload(http, "model", two_layers()), upload(http, "dataset", b"a,b,y\n1,2,0\n3,4,1\n")
    grid = {"grid": {"bounds": [[0, 4], [0, 4]], "resolution": 2, "dataset": data}}
    for kind, points in [("depth_profile", {"dataset": data}), ("geometry", grid)]:
        earlier = request(model, kind=kind, points=points, labels="y", seed=2**62 + 1)
        key = http.post("/v1/analyses", json=earlier).json()["id"]
        http.post(f"/v1/analyses/{key}/cancel")
        page.goto(f"/?like={key}")
        control(page, "Precision").select_option("float64")
        assert sent(page) == earlier | {"precision": "float64"}


def test_the_list_keeps_itself_fresh_and_keeps_its_ticks(page, http):
    old = succeed(http, request(upload(http, "model", two_layers())))["id"]
    page.goto("/")
    page.get_by_label(f"Compare {old[:8]}").check()
    new = succeed(http, request(upload(http, "model", two_layers())))["id"]
    # As when the user comes back to the tab.
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    page.get_by_label(f"Compare {new[:8]}").check()
    expect(page.get_by_role("button", name="Compare")).to_be_enabled()
