"""What a person does on the pages."""

import json

from playwright.sync_api import expect


def choose(page, title, name, content):
    page.get_by_label(f"{title} files", exact=True).set_input_files(
        {"name": name, "mimeType": "a/b", "buffer": content}
    )


def drop(page, title, file):
    """Through the browser's own drag and drop, which a script's events would not set off."""
    box = page.get_by_label(f"{title} files", exact=True).bounding_box()
    place = {"x": box["x"] + 20, "y": box["y"] + 20}
    data = {"items": [], "files": [str(file)], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": step, "data": data, **place})


def row(page, path):
    return page.locator(f"tr:has(.path:text-is('{path}'))").last.locator("td")


def analyse(page, status="succeeded"):
    page.get_by_role("button", name="Analyse").click()
    expect(page.locator("#status")).to_have_text(status)
    # The page's buttons work only once its scripts have run.
    page.wait_for_load_state()
    return page.url.rpartition("/")[2]


def assert_plots_are_shown(page):
    page.wait_for_load_state()
    widths = page.locator("figure img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) >= 2
    assert all(widths)


def control(page, label):
    """Several kinds may have a control of one name, and only the chosen kind's is shown."""
    return page.get_by_label(label, exact=True).locator("visible=true")


def sent(page):
    """The request as it would be sent, once no upload is going on."""
    expect(page.get_by_role("button", name="Analyse")).to_be_enabled()
    return json.loads(page.locator("#request").input_value())


def refused(page):
    """Press Analyse, and return where the page says why it went no further."""
    page.get_by_role("button", name="Analyse").click()
    return expect(page.get_by_role("alert"))
