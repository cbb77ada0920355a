"""Fill in missing cells."""

from typing import Any, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from latentmix.analysis.imputation import default_fit
from latentmix.data.frames.filling import filled_frame, filled_records
from latentmix.data.frames.reading import as_narwhals, is_frame, named_columns
from latentmix.data.frames.records import as_records
from latentmix.estimators import inputs
from latentmix.estimators.roles.base import Role
from latentmix.fitting.driver import quiet_fit
from latentmix.fitting.result.messages import warn
from latentmix.numerics.batching import to_host


class Imputer(OneToOneFeatureMixin, TransformerMixin, Role):
    """Fills each missing cell from a density of whole rows, given the cells that its row has.

    A data frame, with its text and categories, comes back as a frame of the same library. Observed cells
    are never changed.

    Args:
        model: a model of independent rows that has a density, or a family for one component. None takes the
            default of `lm.imputations`, a mixture that follows the table's types, with a k for its size.
        sample_posterior: draw each row's missing cells from their posterior, afresh in every `transform`.
            Otherwise each gets its posterior mean, or for a category its posterior mode.
        handle_unknown: "error" for a category that the fit did not see, or "ignore" to impute that cell too.
        restarts: as for `lm.fit`, if `model` is given.
        max_iter: likewise.
        random_state: None, an integer or a `RandomState`, for the starts and the draws.

    Attributes:
        fit_: the `lm.Fit`.
        n_iter_: its steps.
        n_features_in_: the number of columns.
        feature_names_in_: their names, after a fit to a data frame.

    Example:
        >>> import numpy as np, latentmix as lm
        >>> from latentmix.estimators import Imputer
        >>> imputer = Imputer(lm.Gaussian()).fit([[0, 1], [1, 0], [2, 3], [3, 2]] * 5)
        >>> imputer.transform([[4, np.nan]]).round(3).tolist()
        [[4.0, 3.0]]
    """

    def __init__(
        self,
        model: Any = None,
        *,
        sample_posterior: bool = False,
        handle_unknown: str = "error",
        restarts: Any = "auto",
        max_iter: int = 1000,
        random_state: Any = None,
    ) -> None:
        self.model, self.sample_posterior, self.handle_unknown = model, sample_posterior, handle_unknown
        self.restarts, self.max_iter, self.random_state = restarts, max_iter, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the density to an array or a data frame, which may have missing cells. `y` is unused."""
        inputs.checked_flag(self.sample_posterior, "sample_posterior")
        model, x = self._given_model(), self._rows(X, reset=True)
        request = self._request(model, x)
        with jax.enable_x64(True):
            if model is None:
                fit = default_fit(request.key, x, None, None)
            else:
                fit, messages = quiet_fit(request)
                warn(messages, stacklevel=2)
        self.fit_, self.n_iter_ = to_host(fit), int(fit.n_iter)
        self._note_guesses(x, fit.model)
        self._library: Any = as_narwhals(x).implementation if is_frame(x) else None
        self._draws = np.random.RandomState(inputs.checked_random_state(self.random_state).randint(2**31 - 1))
        return self

    def transform(self, X: Any) -> Any:
        """`X` with its missing cells filled in, and its columns in the order that `fit` saw.

        Records give the kind of frame that `fit` saw, or else a dict of columns.
        """
        x = self._rows(X)
        key = inputs.drawn_key(self._draws) if self.sample_posterior else None
        cells, strays = self._cells(x)
        with jax.enable_x64(True):
            guesses, missing = np.asarray(self.fit_.impute(cells, key=key)), np.isnan(cells) & ~strays
        if isinstance(x, np.ndarray):
            return self._in_given_order(X, np.where(missing, guesses, x).astype(x.dtype))
        if not is_frame(x):
            # The next step of a pipeline takes what it was fitted to, and may go by position.
            columns = named_columns(as_records(x, self._names_in, "X"), self._names_in, "X").cells
            columns = filled_records(columns, missing, guesses, self.fit_._wanted)
            return (
                columns if self._library is None else nw.from_dict(columns, backend=self._library).to_native()
            )
        frame = named_columns(x, self._names_in, "X")
        return filled_frame(frame, missing, guesses, self.fit_._wanted, key is not None)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
