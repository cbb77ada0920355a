"""Put a user's own families and networks, from `model=`, into a saved model."""

import dataclasses
from typing import Any

from latentmix.families.covariates import Covariates
from latentmix.fitting.states.foreign import Foreign, has_foreign
from latentmix.models.autoencoder.model import VAE
from latentmix.models.autoencoder.networks import Network
from latentmix.models.selective.model import SelectiveSSM
from latentmix.numerics.pytree import Record
from latentmix.storage.description import NETWORK


def networks_of(model: Any) -> tuple[Any, ...]:
    """Each is None for the default, or else the user's."""
    if isinstance(model, VAE):
        return model.encoder, model.decoder
    return (model.network,) if isinstance(model, SelectiveSSM) else ()


def needs_model(saved: Any) -> bool:
    return has_foreign(saved) or NETWORK in networks_of(saved)


def with_own_code(saved: Any, given: Any, where: str = "model") -> Any:
    """Numbers are the file's. `given` may leave open what a fit fills in, but may differ in nothing else."""
    if isinstance(saved, Foreign):
        return saved.filled(given, where)
    if given is None and isinstance(saved, Covariates) and not saved.on:
        return saved
    if type(saved) is type(given) is tuple and len(saved) == len(given):
        pairs = enumerate(zip(saved, given, strict=True))
        return tuple(with_own_code(own, other, f"{where}.{index}") for index, (own, other) in pairs)
    if not any(isinstance(value, Record | tuple) for value in (saved, given)):
        if saved is None and given is not None:
            raise _differs(saved, given, where)
        return saved
    if type(saved) is not type(given) or isinstance(saved, tuple):
        raise _differs(saved, given, where)
    changes = {}
    for field in dataclasses.fields(saved):
        if field.init:
            merged = _setting if field.metadata.get("static") else with_own_code
            name = field.name
            changes[name] = merged(getattr(saved, name), getattr(given, name), f"{where}.{name}")
    return saved._replace(**changes)


def _setting(saved: Any, given: Any, where: str) -> Any:
    if saved == NETWORK and isinstance(given, Network):
        return given
    if saved == NETWORK or given not in (None, saved):
        raise _differs(saved, given, where)
    return saved


def _differs(saved: Any, given: Any, where: str) -> ValueError:
    return ValueError(f"{where} was saved as {saved!r:.200}, not {given!r:.200}")
