"""A large table is parsed once, and what is kept of it is trusted no more than the upload."""

import json

import numpy as np
import pytest

from stretchmap_core.inputs.opening import open_dataset
from stretchmap_core.inputs.tables import delimited, kept


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(kept, "SMALLEST_BYTES", 0)
    (tmp_path / "kept").mkdir()

    def read(text, may_keep=False):
        (tmp_path / "table.csv").write_text(text)
        dataset = open_dataset(tmp_path / "table.csv", tmp_path / "scratch", 1 << 20, tmp_path / "kept", may_keep)
        points = dataset.points(None, None, "kind")
        return dataset.info(), points.read(0, points.count), dataset.labels("kind").tolist()

    return read


@pytest.mark.parametrize(("cell", "size"), [("255", 1), ("-0.5", 4), ("", 4), ("0.1", 8), ("16777217", 8)])
def test_a_kept_table_reads_the_same_without_being_parsed(opened, tmp_path, monkeypatch, cell, size):
    text = f"a,b,kind\n1,2,7\n# a comment\n3,{cell},9\n"
    parsed = opened(text, may_keep=True)
    monkeypatch.delattr(delimited, "_parse")
    np.testing.assert_equal(opened(text), parsed)
    assert next((tmp_path / "kept").glob("*.rows")).stat().st_size == 6 * size


def test_what_is_kept_serves_no_other_file(opened):
    opened("a,b,kind\n1,2,x\n3,4,y\n", may_keep=True)
    assert opened("a,b,kind\n1,2,x\n3,5,y\n")[1].tolist() == [[1, 2], [3, 5]]


@pytest.mark.parametrize("change", [{"count": 10**9}, {"count": 0}, {"dtype": "O"}, {"columns": "none"}])
def test_files_that_do_not_fit_together_are_passed_over(opened, tmp_path, change):
    text = "a,b,kind\n1,2,x\n3,4,y\n"
    parsed = opened(text, may_keep=True)
    facts = next((tmp_path / "kept").glob("*.json"))
    facts.write_text(json.dumps(json.loads(facts.read_text()) | change))
    np.testing.assert_equal(opened(text), parsed)
