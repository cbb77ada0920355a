"""Fits and selections as HTML."""

from xml.etree import ElementTree

import jax
import numpy as np

from latentmix.analysis.selection import Selection
from latentmix.analysis.table import Table
from tests.plot.drawn import NAMES


def parsed(shown, index=0):
    table = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")[index]
    assert {node.tag for node in table.iter()} <= {"table", "caption", "thead", "tbody", "tr", "th", "td"}
    assert "mathjax_ignore" in table.get("class")
    return table.findtext("caption"), [[cell.text for cell in row] for row in table.iter("tr")]


def test_a_fits_table_says_what_its_text_does_and_names_stay_text(gaussian):
    found = gaussian.diagnostics._replace(constant_columns=np.array([True, True, False]))
    fit = gaussian._replace(diagnostics=found)
    (caption, rows), (title, *lines) = parsed(fit), repr(fit).splitlines()
    assert caption == title
    cells = rows + parsed(fit, 1)[1]
    assert [" ".join(row).split() for row in cells] == [line.split() for line in lines]
    assert dict(rows)["log-likelihood"] == f"{float(fit.log_likelihood):,.3f}"
    assert repr(NAMES[0]) in dict(rows)["warning"]


def test_batched_and_abstract_fits_are_a_caption(gaussian):
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), gaussian)
    for fit in batch, jax.eval_shape(lambda: gaussian):
        assert parsed(fit) == (repr(fit), [])


def test_a_selection_is_its_table():
    table = Table({"<i>": [NAMES[0], NAMES[1]], "bic": [1234.5, float("nan")], "k": [2, None]})
    rows = [["<i>", "bic", "k"], [NAMES[0], "1,234.500", "2"], [NAMES[1], "-", "-"]]
    assert parsed(Selection(None, table, [])) == (None, rows)


def test_a_long_table_is_cut_and_says_so():
    caption, rows = parsed(Table({"k": list(range(5000))}))
    assert (caption, len(rows)) == ("The first 200 of 5,000 rows", 201)
