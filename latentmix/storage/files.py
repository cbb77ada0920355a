"""`save` and `load`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from latentmix.fitting.inputs import checked_model
from latentmix.fitting.online.update import Memory
from latentmix.fitting.result.record import Fit
from latentmix.fitting.states.state import State
from latentmix.models.base.model import Model
from latentmix.numerics.batching import is_traced
from latentmix.numerics.meshes import apart_from_context
from latentmix.numerics.precision import has_x64, on_device
from latentmix.numerics.programs.forks import check_not_forked
from latentmix.storage import archive, version1
from latentmix.storage.description import decoded, encoded
from latentmix.storage.fits import checked_fit
from latentmix.storage.own_code import needs_model, with_own_code
from latentmix.storage.states import checked_state
from latentmix.storage.tags import VERSION

_INCONSISTENT = "its content is inconsistent"


def save(path: str | os.PathLike[str], fit: Fit | State) -> None:
    """Write a fit, a batch of fits or a state from `iterate` to one `.npz` file, which holds no code.

    The file is replaced in one step, so a save that fails or is killed leaves the old one whole.

    Args:
        path: the file's name, which is used as given. Its folder must exist.
        fit: what to save.

    Raises:
        TypeError: if `fit` is traced, or has a name or a setting that a file cannot hold.
        ValueError: if `load` would refuse the file.

    Example:
        >>> import jax, tempfile, latentmix as lm
        >>> fit = lm.fit(jax.random.key(0), lm.KMeans(2), [0.0, 1.0, 10.0, 11.0])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     lm.save(f"{folder}/fit.npz", fit)
        ...     float(lm.load(f"{folder}/fit.npz").objective)
        -1.0
    """
    check_not_forked()
    target = _checked_path(path)
    if not isinstance(fit, Fit | State):
        raise TypeError(f"fit must be a Fit, or a State from lm.iterate, not {fit!r:.60}.")
    if is_traced(fit):
        raise TypeError("fit is traced, so it has no values yet; save it outside jit, vmap and grad.")
    content, arrays = encoded(_for_file(fit))
    with _refusing("save", path):
        # Nothing takes the place of a good file unless it can be read back.
        _restored(_tree(content, arrays, VERSION), _model_of(fit))
        archive.write(target, content, arrays)


def load(path: str | os.PathLike[str], *, model: Model | None = None) -> Any:
    """Read the `Fit` or `State` that `save` wrote. Nothing that the file names is imported or run.

    Args:
        path: the file's name.
        model: the model as it was given to `fit`. It is needed only if that has your own `Family`,
            `Model` or networks, whose code it supplies. All numbers come from the file.

    Raises:
        ValueError: if the file is damaged, foreign, of a newer format or past a limit; or if `model` is
            needed or does not match.
    """
    check_not_forked()
    source = _checked_path(path)
    if model is not None:
        model = checked_model(model)
    with open(source, "rb") as file, _refusing("load", path):
        tree = _restored(_tree(*archive.read(file)), model)
    # A fit goes on the device and a state stays on the host, as `fit` and `iterate` return them.
    return apart_from_context(lambda _: on_device(tree), None) if isinstance(tree, Fit) else tree


def _for_file(tree: Fit | State) -> Fit | State:
    """Without what loading or resuming makes again."""
    if isinstance(tree, State):
        return tree._for_file()
    if np.any(tree._is_updated) or tree._statistics is None:
        return tree
    return tree._replace(_online=Memory._make([tree._online.guide._replace(average=None), None]))


def _tree(content: Any, arrays: archive.Arrays, version: int) -> Fit | State:
    with _blaming(_INCONSISTENT):
        if version == 1:
            version1.migrate(content, arrays)
        tree = decoded(content, arrays)
        if not isinstance(tree, Fit | State):
            raise ValueError("it is neither a fit nor a state")
        if tree._dtype not in (np.float32, np.float64):
            raise ValueError(f"it is in {tree._dtype}")
        if not isinstance(_model_of(tree), Model):
            raise ValueError("it has no model")
    return tree


def _restored(tree: Any, model: Model | None) -> Fit | State:
    with _blaming(_INCONSISTENT):
        is_needed = needs_model(saved := _model_of(tree))
    if model is not None:
        with _blaming("model= does not match"):
            saved = with_own_code(saved, model)
    elif is_needed:
        raise ValueError(
            "its model is your own, or has your own family or networks, whose code no file holds; "
            "pass the model that was fitted, as in lm.load(path, model=model)"
        )
    fault = f"model= does not match, or {_INCONSISTENT}" if is_needed else _INCONSISTENT
    with _blaming(fault), jax.enable_x64(has_x64() or tree._dtype == np.float64):
        if isinstance(tree, Fit):
            return checked_fit(tree._replace(model=saved))
        return checked_state(tree._replace(_model=saved))


def _model_of(tree: Fit | State) -> Model:
    return tree.model if isinstance(tree, Fit) else tree._model


def _checked_path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path comes first, and must be a file's name, not a {type(path).__name__}.")
    return Path(os.fsdecode(path))


@contextmanager
def _refusing(verb: str, path: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot {verb} {os.fsdecode(path)!r}: {error}.") from error.__cause__


@contextmanager
def _blaming(fault: str) -> Iterator[None]:
    """The models' own code is run on what the file says, so a fault can show as any exception."""
    try:
        yield
    except Exception as error:
        detail = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(f"{fault}: {detail:.500}") from error
