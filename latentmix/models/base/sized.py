"""A model whose number of components is its argument `k`."""

from typing import Any, Self

import numpy as np

from latentmix.models.base.model import Model


class Sized(Model):
    """A subclass has the fields `k` and `_size`. The second is how many of a padded model's are in use."""

    @property
    def _n_components(self) -> int:
        return vars(self)["k"]

    @property
    def _n_used(self) -> Any:
        return self._n_components if vars(self).get("_size") is None else vars(self)["_size"]

    def _padded(self, k: int) -> Self:
        return self._replace(k=k, _size=np.int32(self._n_components))
