"""A file holds nothing of a row of weight zero, and does not grow with the rows."""

import numpy as np
import pandas as pd
import pytest

import latentmix as lm
from tests.helpers import slow_except
from tests.storage.cases import FITS


def with_first_rows(value, source):
    """With its first two rows copied from others."""
    if isinstance(value, pd.DataFrame):
        return value.iloc[[source, source + 1, *range(2, len(value))]].reset_index(drop=True)
    return np.concatenate([value[source : source + 2], value[2:]])


@pytest.mark.parametrize("name", slow_except(["kmeans"], reversed(FITS)))
def test_a_file_is_the_same_whatever_an_absent_row_holds(name, tmp_path):
    case, contents = FITS[name], []
    extra = {"weights": np.arange(len(case.x)) >= 2}
    if case.model._inputs.is_sequential and not isinstance(case.model, lm.LDA):
        first = max(2, case.model._inputs.lags + 1)
        extra = {"weights": [0, 1], "lengths": [first, len(case.x) - first]}
    for source in 20, 45:
        if "covariates" in case.extra:
            extra["covariates"] = with_first_rows(case.extra["covariates"], source)
        changed = case._replace(x=with_first_rows(case.x, source), extra=extra)
        for saved in changed.fit(), changed.state(0):
            lm.save(tmp_path / "file.npz", saved)
            contents.append((tmp_path / "file.npz").read_bytes())
            with np.load(tmp_path / "file.npz") as file:
                shapes = {key: file[key].shape for key in file if key != "description"}
            # The rows, as they are and as they are padded. LDA has a summary of each of its 64 inner columns.
            per_row = {48, 50, 56} | (set() if isinstance(case.model, lm.LDA) else {64})
            # This model happens to have 56 coordinates.
            per_row -= {56} if name == "curved" else set()
            assert not [key for key, shape in shapes.items() if per_row & set(shape)]
    assert contents[:2] == contents[2:]
