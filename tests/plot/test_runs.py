import numpy as np
import pytest

import latentmix as lm
from latentmix import plot
from latentmix.analysis.selection import Selection
from latentmix.analysis.table import Table
from tests.helpers import KEY, mixture
from tests.plot.drawn import NAMES, legend, line, rendered_text


def selection_of(criterion, *rows):
    """The rows come best first."""
    names = "rank", "index", "model", "k", criterion, "n_parameters", "status"
    rows = [(rank, *row) for rank, row in enumerate(rows, 1)]
    return Selection(None, Table(zip(names, map(list, zip(*rows, strict=True)), strict=True)), [])


def test_traces_end_at_the_objective_and_share_axes(gaussian, kmeans):
    ax = plot.trace(gaussian, label=NAMES[0])
    steps, values = ax.lines[0].get_xydata().T
    assert steps.tolist() == list(range(1, int(gaussian.n_iter) + 1))
    assert values[-1] == pytest.approx(float(gaussian.log_likelihood), rel=1e-5)
    assert ax.get_ylabel() == "log-likelihood"
    plot.trace(kmeans, label="_other", ax=ax)
    assert ax.lines[0].get_color() != ax.lines[1].get_color()
    assert [text.strip() for text in legend(ax)] == [NAMES[0], "_other"]
    assert {NAMES[0], "minus the inertia"} <= rendered_text(ax)


def test_restarts_are_ranked_and_sorted_into_kinds(gaussian):
    flags = {"reached": [0, 1, 0, 0, 0, 1], "spurious": [0, 0, 1, 0, 0, 0], "converged": [1, 1, 1, 0, 0, 1]}
    found = gaussian.diagnostics._replace(**{f"restart_{name}": np.bool_(on) for name, on in flags.items()})
    objectives = np.array([-5, -2, -1, np.nan, -9, -2.1])
    fit = gaussian._replace(objective=np.float32(-2), restart_objectives=objectives, diagnostics=found)
    ax = plot.restarts(fit)
    assert line(ax, "spurious (1)").tolist() == [[1], [-1]]
    assert line(ax, "reached the best (2)").tolist() == [[2, 3], [-2, -2.1]]
    assert line(ax, "another optimum (1)").tolist() == [[4], [-5]]
    assert line(ax, "stopped early (1)").tolist() == [[5], [-9]]
    assert ax.get_title("right") == "1 not finite"
    ax = plot.restarts(fit._replace(restart_objectives=objectives + 4 * (objectives == -5)))
    assert line(ax, "higher, but passed over (1)")[1] == -1


@pytest.mark.slow
def test_criterion_has_each_fits_own_score_on_its_kinds_line(frame):
    models = [mixture(covariance, k) for covariance in ("full", "diag") for k in (3, 1, 2)]
    selection = lm.select(KEY, models, frame, restarts=4, method=lm.EM())
    ax, scores = plot.criterion(selection), [float(fit.bic) for fit in selection.fits]
    np.testing.assert_allclose(line(ax, "full"), [[1, 2, 3], np.roll(scores[:3], -1)], rtol=1e-6)
    np.testing.assert_allclose(line(ax, "diag"), [[1, 2, 3], np.roll(scores[3:], -1)], rtol=1e-6)
    np.testing.assert_allclose(line(ax, "best")[:, 0], [selection.best.model.k, min(scores)], rtol=1e-6)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("k", "BIC (lower is better)")


def test_degenerate_and_failed_models_are_off_the_line():
    rows = [
        (1, 2, 5.0, "ok, small"),
        (0, 1, 3.0, "ok"),
        (2, 3, 90.0, "collapsed"),
        (3, 4, np.nan, "failed: no"),
    ]
    ax = plot.criterion(selection_of("cv", *((i, f"KMeans(k={k})", k, s, 1, why) for i, k, s, why in rows)))
    np.testing.assert_array_equal(line(ax, "KMeans"), [[1, 2, 3, 4], [3, 5, np.nan, np.nan]])
    assert ax.lines[1].get_xydata().tolist() == [[3, 90]]
    assert line(ax, "best").tolist() == [[2], [5]]
    assert legend(ax) == ["KMeans", "best", "degenerate"]
    assert "higher is better" in ax.get_ylabel()


def test_factor_models_are_placed_by_rank():
    models = [kind(rank) for kind in (lm.FactorAnalysis, lm.PPCA) for rank in (2, 1)]
    ax = plot.criterion(
        selection_of("aic", *((i, str(m), None, 1.0 * i, 9, "ok") for i, m in enumerate(models)))
    )
    assert line(ax, "PPCA").tolist() == [[1, 2], [3, 2]]
    assert legend(ax) == ["FactorAnalysis", "PPCA", "best"]
    assert ax.get_xlabel() == "rank"
