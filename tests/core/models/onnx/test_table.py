from pathlib import Path

from stretchmap_core.models.onnx.table import updated


def test_the_operator_table_in_the_docs_is_current():
    page = (Path(__file__).parents[4] / "docs/reference/operators.md").read_text(encoding="utf-8")
    assert page == updated(page), "run: make docs"
