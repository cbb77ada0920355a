import gc
import os
from itertools import groupby
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from latentmix.numerics import compiling
from latentmix.numerics.programs import disk, memory

# Compilation is nearly all of the tests' time. They also share shapes where they can.
CACHE = Path(__file__).parents[1] / ".cache"
os.environ.setdefault(disk.VARIABLE, str(CACHE / "latentmix"))
jax.config.update("jax_compilation_cache_dir", str(CACHE / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# Tracing makes millions of lasting objects, which every full collection would visit.
gc.set_threshold(100_000, 50, 100)
# JAX's own programs soon fill the usual share, and each eviction then costs a full collection.
memory._SHARE_OF_MAPPINGS = 0.6

settings.register_profile("quick", max_examples=15, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run only the last so many cases of each parametrised test")
    parser.addoption("--without-quick", action="store_true", help="leave out tests that have a quick case")
    parser.addoption("--optimise", type=int, choices=[0, 1], help="compile sooner, at this level of XLA's")
    parser.addoption(
        "--as-gpu", action="store_true", help="run every test with the algorithms meant for a GPU"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Nearly every case compiles its own programs, so together they take longer than CI may."""
    with_quick_case = {_function(item) for item in items if not item.get_closest_marker("slow")}
    # The cases are selected by their marks in here.
    yield
    if config.getoption("without_quick"):
        items[:] = [item for item in items if _function(item) not in with_quick_case]
    if most := config.getoption("cases"):
        items[:] = [item for _, cases in groupby(items, _function) for item in list(cases)[-most:]]


def _function(item):
    return item.path, item.originalname


def pretend_gpu(monkeypatch):
    """A small card, as its blocks must fit the memory of the machine that runs the tests."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("latentmix.numerics.devices.memory._statistics", lambda: {"bytes_limit": 2**31})


def pytest_configure(config):
    """XLA reads its flags only once."""
    # There is a worker on every core, so compiling in parallel only adds work.
    flags = ["--xla_cpu_parallel_codegen_split_count=1"]
    if (level := config.getoption("optimise")) is not None:
        flags += [f"--xla_backend_optimization_level={level}"]
        flags += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
    if level == 0:
        # The programs of a fit set their own level. On large data, 0 would lose more time than it gains.
        own_level = compiling.optimization_level
        compiling.optimization_level = lambda size, _: 1 if own_level(size, False) is None else 0
    if config.getoption("as_gpu"):
        os.environ[disk.VARIABLE] = "off"
        pretend_gpu(pytest.MonkeyPatch())
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations(monkeypatch):
    """The names of the programs that are new to this process."""
    names = []

    def record(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details["fun_name"])

    monkeypatch.setenv(disk.VARIABLE, "off")
    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture
def own_programs(monkeypatch):
    """For a test that patches code which is traced. It shares no program with any other test."""
    monkeypatch.setenv(disk.VARIABLE, "off")
    memory.forget_all()
    yield
    memory.forget_all()


@pytest.fixture
def as_gpu(own_programs, monkeypatch):
    """The library takes the algorithms that are meant for a GPU, whatever device runs them."""
    pretend_gpu(monkeypatch)
    jax.clear_caches()
    yield
    jax.clear_caches()
