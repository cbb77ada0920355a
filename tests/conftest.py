import os
from itertools import groupby
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# Compilation is nearly all of the tests' time. They also share shapes where they can.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile("quick", max_examples=15, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

NOT_QUICK = "slow", "unoptimised"


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run only the last so many cases of each parametrised test")
    parser.addoption("--without-quick", action="store_true", help="leave out tests that have a quick case")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Nearly every case compiles its own programs, so together they take longer than CI may."""
    with_quick_case = {_function(item) for item in items if not any(map(item.get_closest_marker, NOT_QUICK))}
    # The cases are selected by their marks in here.
    yield
    if config.getoption("without_quick"):
        items[:] = [item for item in items if _function(item) not in with_quick_case]
    if most := config.getoption("cases"):
        items[:] = [item for _, cases in groupby(items, _function) for item in list(cases)[-most:]]


def _function(item):
    return item.path, item.originalname


def pytest_configure(config):
    """Less optimisation compiles sooner, by up to five times. XLA reads this only once."""
    level = {"unoptimised": 0, "slow": 1}.get(config.option.markexpr)
    if level is not None:
        older_generator = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
        os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level={level}{older_generator}"


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def bounded_mappings():
    """JAX keeps every program, each with hundreds of memory mappings, and Linux allows a process 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
