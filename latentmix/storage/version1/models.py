"""What changed since version 1 in models, their parameters and their probes."""

import numpy as np

from latentmix.storage.archive import Arrays
from latentmix.storage.version1.nodes import Fields, Migration, array_of, new_node


def _with_level_climbs(fields: Fields, arrays: Arrays) -> None:
    """The run has seen no noise, and tries the probes from the first, as their numbers have changed."""
    highest, probed = (array_of(fields[name], arrays) for name in ("highest", "probed"))
    arrays[fields["probed"]["array"]] = np.zeros_like(probed)
    arrays[fields["is_probing"]["array"]] = np.zeros(probed.shape, bool)
    for name in "probed_from", "mark":
        fields[name] = new_node(np.full_like(highest, -np.inf), arrays)
    fields["noise"] = new_node(np.zeros_like(highest), arrays)
    fields["level_passes"] = new_node(np.zeros_like(probed), arrays)


def _with_roles(fields: Fields, arrays: Arrays) -> None:
    """No row was held out, and none was an outlier."""
    if fields["means"] is None:
        fields.update(limits=None, cut=None, held_share=None)
        return
    means = array_of(fields["means"], arrays)
    fields["limits"] = new_node(np.full_like(means, np.finfo(means.dtype).max), arrays)
    fields.update({name: new_node(np.zeros_like(means[..., 0]), arrays) for name in ("cut", "held_share")})


MIGRATIONS: dict[str, Migration] = {
    "accelerated_em.state": _with_level_climbs,
    "vae": _with_roles,
    "mixture": lambda fields, _: fields.update(weights_on=None),
    "own_family": lambda fields, _: fields.update(faults=None),
    "item_response": lambda fields, _: fields.update(least_nodes=None),
}
