"""What the driver asks of a model.

As for families, parameters have a published form and a working form. The driver's part of a model,
whose names start with an underscore, takes the working form. It is internal and may change.
"""

from abc import ABC, abstractmethod
from operator import attrgetter
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.frames.header import Headers
from latentmix.data.frames.reading import in_order_of
from latentmix.data.input.arrays import as_matrix, cast, checked_count, checked_key, working_dtype
from latentmix.data.input.covariates import read_covariates
from latentmix.data.input.new_rows import check_width
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Cost, Fast
from latentmix.families.custom.subclassing import refuse_ignored_overrides
from latentmix.families.custom.wrapping import wrappers_in
from latentmix.models.base.abilities import (
    Components,
    Density,
    Diagnosis,
    EMStep,
    Gradients,
    InputSpec,
    Objective,
    ParameterSpec,
    Sharing,
    Starts,
    Unsupported,
    supported,
)
from latentmix.numerics.compiling import compiled
from latentmix.numerics.meshes import unrepeated
from latentmix.numerics.precision import with_methods_in_own_precision
from latentmix.numerics.pytree import Record, unsaved
from latentmix.parameters.description import Described, describe
from latentmix.parameters.fixed import Fixed

MOST_COMPONENTS = 2**20
_ROWS_PER_PARAMETER, _ROWS_PER_COMPONENT = 4, 64


@with_methods_in_own_precision
class Model(Record, ABC):
    """An immutable description of a model. It holds no fitted state.

    The public methods are pure: they check shapes but not values, and work under `jit`, `vmap`
    and `grad`. `x` is (rows, columns), or 1-D for one column, with NaN in missing cells.
    """

    _headers: Headers | None = unsaved()
    """Set in a fit's model, so that a frame that is passed with it is matched to the parameters by name."""

    def __init_subclass__(cls, **options: Any) -> None:
        methods = "init", "log_prob", "constraints", "log_prior"
        refuse_ignored_overrides(cls, methods, "lm.Model")
        super().__init_subclass__(**options)
        with_methods_in_own_precision(cls)

    def sample(
        self, key: Array, params: Any, n: int, *, covariates: Any = None
    ) -> tuple[Float[Array, "n columns"], Array]:
        """Draw `n` rows and the latent variable of each. For a model of sequences, they are one sequence."""
        supported(self._density, "sample")
        params, n = checked_params(self, params), checked_count(n, "n", 0, 2**31 - 1)
        return _sample(checked_key(key), self, params, n, checked_covariates(self, covariates, n, params))

    # Description

    @property
    def _n_components(self) -> int:
        """The driver counts a continuous latent variable as one component."""
        return 1

    @property
    def _dtype(self) -> Any:
        """The type that this model was fitted in, or None."""
        nodes = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Columns))
        return next((node.centre.dtype for node in nodes if isinstance(node, Columns)), None)

    @property
    def _inputs(self) -> InputSpec:
        return InputSpec()

    @property
    @abstractmethod
    def _parameters(self) -> ParameterSpec: ...

    @abstractmethod
    def _cost(self, n_columns: int) -> Cost: ...

    # Fitting, in the order of use

    def _inspect(self, data: Inspection, params: Any) -> Self:
        """The model with its shapes settled, from the data and any published parameters to start from."""
        return self

    @abstractmethod
    def _resolve(self, columns: Columns, rows: Data) -> Self:
        """The model with the scales of the data and default priors. Scoring works without."""

    def _to_working(self, params: Any) -> Any:
        return params

    @property
    @abstractmethod
    def _starts(self) -> Starts: ...

    @abstractmethod
    def _expect(self, params: Any, rows: Rows, fast: Fast) -> tuple[Float[Array, ""], Any]:
        """The E-step: the data's part of the objective, and additive statistics with a field `counts`."""

    @property
    def _objective(self) -> Objective:
        return Objective()

    @property
    @abstractmethod
    def _diagnosis(self) -> Diagnosis: ...

    def _publish(self, params: Any) -> Any:
        return params

    # Abilities, which a model has or lacks

    @property
    def _density(self) -> Density | Unsupported:
        return Unsupported(
            f"is undefined for {type(self).__name__}, which is not a probability model; "
            'use lm.Mixture(lm.Gaussian("spherical"), k).'
        )

    @property
    def _em(self) -> EMStep | Unsupported:
        return NO_M_STEP

    @property
    def _gradients(self) -> Gradients | Unsupported:
        return Unsupported(
            f"cannot fit {type(self).__name__}, whose E-step is an iterative optimisation that is not "
            "differentiated; use lm.EM() or lm.MinibatchEM."
        )

    @property
    def _components(self) -> Components | Unsupported:
        return Unsupported(
            f"cannot be used with {self}, whose latent variable is continuous; use lm.Mixture or lm.HMM."
        )


NO_M_STEP = Unsupported("needs an M-step, which the model lacks; use lm.Gradient(optimizer).")


def forwarded(path: str) -> Any:
    """A member that a model takes from a value of its own, such as "_parts.em"."""
    return property(attrgetter(path))


def n_used(model: Model) -> Any:
    """Fewer than its number of components if the model is padded."""
    return components.n_used if (components := model._components) else 1


def is_exchangeable(model: Model) -> bool:
    return bool((components := model._components) and components.is_exchangeable)


def sharing_of(model: Model) -> Sharing:
    return supported(supported(model._components).sharing)


def has_users_density(model: Model) -> bool:
    """If so, nothing is known of its support, its accuracy, or how it can collapse."""
    return bool(wrappers_in(model))


def rows_needed(model: Model, n_columns: int) -> int:
    """How many rows it takes to determine the parameters."""
    by_size = _ROWS_PER_PARAMETER * model._cost(n_columns).parameters
    return model._starts.rows_needed or max(by_size, _ROWS_PER_COMPONENT * model._n_components)


def require_point_estimate(model: Model, asked_for: str) -> None:
    if reason := model._objective.why_no_likelihood:
        raise ValueError(f"{asked_for} {reason}")


def described(
    model: Model, published: Any, argument: str = "params", batch: tuple[int, ...] = ()
) -> Described:
    return describe(model._parameters.description, published, argument, model._n_components, batch)


def n_parameters(model: Model, published: Any, fixed: Fixed, batch: tuple[int, ...] = ()) -> Any:
    """The free ones."""
    n_active = components.n_active(published) if (components := model._components) else None
    k = n_used(model) if n_active is None else n_active
    return described(model, published, batch=batch).n_free(k, fixed) - model._parameters.n_redundant(fixed)


def checked_params(model: Model, published: Any, argument: str = "params", dtype: Any = None) -> Any:
    """Arrays of the right shapes, in one floating-point type."""
    return in_one_type(described(model, unrepeated(published), argument).arrays(), dtype)


def in_one_type(params: Any, dtype: Any = None) -> Any:
    if dtype is None:
        dtype = np.result_type(*map(working_dtype, jax.tree.leaves(params)))
    return jax.tree.map(lambda leaf: cast(leaf, dtype), params)


def checked_covariates(model: Model, covariates: Any, rows: int, params: Any) -> Any:
    """A matrix, or None for a model that takes none. With parameters, it has their type and width."""
    check_covariates_given(model, covariates)
    if covariates is None:
        return None
    if (header := fitted_headers(model).covariates) is not None and takes_levels(model):
        matrix, _ = read_covariates(covariates, None, True, header)
    else:
        matrix = as_matrix(in_order_of(covariates, header), "covariates")
    return covariates_for(model, matrix, rows, params)


def covariates_for(model: Model, matrix: Any, rows: int, params: Any) -> Any:
    """The same checks, on a matrix that has been read."""
    if len(matrix) != rows:
        raise ValueError(f"covariates has {len(matrix)} row(s), but must have {rows}, one for each row of x.")
    if params is None:
        return matrix
    check_width(matrix, model._inputs.n_covariates(params), "covariates")
    return cast(matrix, jax.tree.leaves(params)[0].dtype)


def check_covariates_given(model: Model, covariates: Any) -> None:
    spec = model._inputs
    if not spec.uses_covariates if covariates is None else spec.takes_covariates:
        return
    if covariates is None:
        raise ValueError(f"{model} needs covariates; pass them as covariates=table, beside x.")
    if not hasattr(model, "family") or not model._density:
        raise ValueError(f"covariates are not used by {model}; leave them out.")
    on = "transitions_on" if hasattr(model, "transitions_on") else "weights_on"
    raise ValueError(
        f"covariates are not used by {model}; leave them out, name them in {on}= if they predict the "
        f"{model._diagnosis.noun}, or use lm.Regression(family) if they predict the columns within one."
    )


def takes_levels(model: Model) -> bool:
    """Whether covariates may be text or categorical. A user's own code gets them as numbers."""
    return not any(wrapper._uses_covariates for wrapper in wrappers_in(model))


def fitted_headers(model: Model) -> Headers:
    return model._headers or Headers()


@compiled("n")
def _sample(key: Array, model: Model, params: Any, n: int, covariates: Any) -> tuple[Array, Array]:
    return supported(model._density).sample(key, model._to_working(params), jnp.arange(n) == 0, covariates)
