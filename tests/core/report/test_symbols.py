from markupsafe import Markup

from stretchmap_core.report.symbols import NOTE, explained


def test_the_name_of_a_norm_is_not_taken_for_the_depth():
    norm, depth = explained(Markup("<li>0.07 (L∞){0}</li><li>ln s / L{0}</li>").format(NOTE)).split("</li>")[:2]
    assert "largest entry" in norm
    assert "L is the depth" not in norm
    assert "L is the depth" in depth
