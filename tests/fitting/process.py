"""One of two processes of a fit. Its arguments are the port, its number, and what it is to do."""

import json
import os
import sys

import jax
import numpy as np

port, number, task = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(f"127.0.0.1:{port}", 2, number, [0, 1], heartbeat_timeout_seconds=30)

import latentmix as lm  # noqa: E402
from tests.helpers import KEY, quiet_fit  # noqa: E402
from tests.spread import LENGTHS, STEPS, problem  # noqa: E402

mesh = jax.make_mesh((4,), ("rows",))
model, x, options = problem("mixture")
own = [slice(353), slice(353, None)][number]
parted = {"init_labels": options["init_labels"][own], "mesh": mesh}

if task == "die":
    for state in lm.iterate(KEY, model, x[own], **parted, max_iter=10**6, tol=0):
        if number == 1 and state.n_iter == 3:
            os._exit(1)

found = {"mixture": quiet_fit(model, x[own], **parted, **STEPS).objective}
found["streamed"] = quiet_fit(model, np.array_split(x[own], 3), **parted, **STEPS).objective
even = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("rows")), x[number:1000:2])
fit = quiet_fit(lm.KMeans(3), even, jax.random.key(number), restarts=2)
found["global array"], found["own labels"] = fit.objective, fit.predict(even).addressable_data(0).size
found["restarts"] = quiet_fit(lm.KMeans(3), x[:1000], restarts=4, mesh=mesh, shard="restarts").objective
model, x, options = problem("hmm")
sequences = [slice(3), slice(3, None)][number]
chained = {"lengths": LENGTHS[sequences], "weights": options["weights"][sequences]}
found["hmm"] = quiet_fit(model, x[own], **chained, **parted, **STEPS).objective
found = {name: float(value) for name, value in found.items()}
try:
    lm.fit(KEY, lm.KMeans(3), np.full((9, 2), np.inf if number else 0), mesh=mesh)
except ValueError as error:
    found["error"] = str(error)
print(json.dumps(found))
