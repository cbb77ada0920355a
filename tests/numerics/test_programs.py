"""Programs that are kept on disk and in memory. A stale or damaged one would be a wrong answer."""

import io
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import latentmix as lm
from latentmix.numerics import compiling
from latentmix.numerics.programs import disk, memory, waiting
from tests.helpers import KEY, clusters, mixture, quiet_fit
from tests.storage.cases import REAL, Laplace

pytestmark = pytest.mark.thorough

ROOT = Path(__file__).parents[2]
PROGRAM = """
import json, sys, jax, numpy as np, latentmix as lm
traced = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: "to_mlir_module" in event and traced.append(details["fun_name"])
)
x = np.random.default_rng(0).normal(size=(64, 8)) + 9 * (np.arange(64) % 2)[:, None]
{body}
print(json.dumps([np.asarray(result, float).tolist(), traced]))
"""
# With eight columns, it calls LAPACK.
FIT = """
model = lm.Mixture(lm.Gaussian(), 2)
result = lm.fit(jax.random.key(0), model, x, init_labels=np.arange(64) % 2, method=lm.EM()).log_prob(x)
"""
SCORE = """
params = lm.MixtureParams([0.5, 0.5], lm.GaussianParams(x[:2], [1.0, 2.0]))
result = lm.Mixture(lm.Gaussian("spherical"), 2).log_prob(params, x)
"""


class Outcome(NamedTuple):
    result: list
    traced: list

    @property
    def has_compiled(self):
        return "jit(score_blocks)" in self.traced


def process(folder, body=SCORE, source=ROOT, **variables):
    environment = os.environ | {disk.VARIABLE: str(folder), "PYTHONPATH": str(source)} | variables
    command = [sys.executable, "-W", "error", "-c", PROGRAM.format(body=body)]
    done = subprocess.run(command, env=environment, cwd=source, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return Outcome(*json.loads(done.stdout))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A folder with one entry, and the result without any."""
    folder = tmp_path_factory.mktemp("programs") / "cache"
    process(folder)
    return folder, process("off").result


@pytest.fixture
def folder(filled, tmp_path):
    return shutil.copytree(filled[0], tmp_path / "cache")


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty folder, for this process."""
    monkeypatch.setenv(disk.VARIABLE, str(tmp_path))
    return tmp_path


def test_a_second_process_neither_traces_nor_compiles_a_fit(tmp_path):
    first, second = process(tmp_path, FIT), process(tmp_path, FIT)
    assert second.result == first.result
    ours = {
        "jit(_set_up)",
        "jit(start)",
        "jit(run_steps)",
        "jit(_judge)",
        "jit(publish)",
        "jit(score_blocks)",
    }
    # Compiling ahead has prepared no program twice.
    assert sorted(name for name in first.traced if name in ours) == sorted(ours)
    assert not ours & set(second.traced)


@pytest.mark.skipif(sys.platform != "linux", reason="the variable is Linux's")
def test_the_folder_is_the_users_cache_by_default(tmp_path):
    process("", f"import os; del os.environ[{disk.VARIABLE!r}]" + SCORE, XDG_CACHE_HOME=str(tmp_path))
    assert len(list((tmp_path / "latentmix").iterdir())) == 1
    assert not (tmp_path / "latentmix").stat().st_mode & 0o077


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda own: own[:-9], lambda own: own[:99] + b"?" + own[99:]]
)
def test_a_damaged_entry_is_replaced(damage, folder, filled):
    (entry,) = folder.iterdir()
    entry.write_bytes(damaged := damage(entry.read_bytes()))
    assert process(folder).result == filled[1]
    assert disk.read(folder, entry.stem) is not None
    assert entry.read_bytes() != damaged


def test_a_folder_that_cannot_be_written_changes_nothing(tmp_path, filled):
    # Modes would not stop a superuser, but a file in the path does.
    (tmp_path / "file").touch()
    assert process(tmp_path / "file" / "cache").result == filled[1]
    (tmp_path / "read-only").mkdir(0o500)
    assert process(tmp_path / "read-only").result == filled[1]


def test_a_full_disk_changes_nothing_and_keeps_no_fragment(tmp_path, filled):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert process(tmp_path, full + SCORE, PYTHONDONTWRITEBYTECODE="1").result == filled[1]
    assert not list(tmp_path.iterdir())


def test_eight_processes_can_start_at_once(tmp_path, filled):
    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(process, [tmp_path / "cache"] * 8))
    assert [outcome.result for outcome in outcomes] == [filled[1]] * 8
    assert len(list((tmp_path / "cache").iterdir())) == 1
    assert not process(tmp_path / "cache").has_compiled


def test_jaxs_own_cache_can_be_on_too(tmp_path, filled):
    own = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    *_, last = (process(tmp_path / name, **own) for name in ("first", "second", "second"))
    assert (last.result, last.has_compiled) == (filled[1], False)
    assert not list((tmp_path / "jax").glob("jit_score_blocks*"))


def test_an_edit_to_the_source_is_never_served_an_old_program(folder, filled, tmp_path):
    shutil.copytree(ROOT / "latentmix", tmp_path / "latentmix")
    assert not process(folder, source=tmp_path).has_compiled
    path = tmp_path / "latentmix/families/gaussian/family.py"
    path.write_text(path.read_text("utf-8").replace("- 0.5 * squares", "- 0.6 * squares"), "utf-8")
    assert process(folder, source=tmp_path).result != filled[1]


@pytest.mark.parametrize(
    "variables",
    [{"XLA_FLAGS": "--xla_cpu_enable_fast_min_max=true"}, {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}],
)
def test_other_settings_get_other_programs(variables, folder):
    assert process(folder, **variables).has_compiled


def test_flags_that_xla_has_read_count_even_once_they_are_unset(folder):
    unset = f"import os; jax.numpy.ones(1).sum(); os.environ['XLA_FLAGS'] = {os.environ['XLA_FLAGS']!r}"
    assert process(folder, unset + SCORE, XLA_FLAGS="--xla_cpu_enable_fast_math=true").has_compiled


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process to some cores")
def test_programs_that_call_lapack_do_not_hang_in_threads():
    """Two such calls at once would take both of XLA's threads."""
    body = """
import faulthandler, os, warnings
faulthandler.dump_traceback_later(300, exit=True), warnings.simplefilter("ignore")
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
x = np.random.default_rng(0).normal(size=(500, 16)) + 5 * (np.arange(500) % 8)[:, None]
models = [lm.Mixture(lm.Gaussian(prior=prior), 8) for prior in (None, lm.NormalInverseWishart())]
result = [fit.objective for fit in lm.select(jax.random.key(0), models, x, max_iter=20).fits]
"""
    assert np.isfinite(process("off", body, XLA_FLAGS="").result).all()


def test_a_thread_can_compile_after_the_main_one_has_ended(tmp_path):
    body = """
import os, threading
def work():
    threading.main_thread().join()
    print(json.dumps([lm.KMeans(2).predict(lm.KMeansParams(x[:2]), x[:2]).tolist(), traced]))
threading.Thread(target=work).start()
sys.exit()
"""
    assert process(tmp_path, body).result == [0, 1]


@pytest.mark.parametrize("target", ["folder", "entry"])
def test_what_others_can_write_to_is_not_loaded(target, folder):
    (entry,) = folder.iterdir()
    assert disk.read(folder, entry.stem) is not None
    (folder if target == "folder" else entry).chmod(0o770)
    assert disk.read(folder, entry.stem) is None


def test_another_users_folder_is_neither_read_nor_written(folder, monkeypatch):
    (entry,) = folder.iterdir()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    disk.write(folder, "new", b"program")
    assert (disk.read(folder, entry.stem), list(folder.iterdir())) == (None, [entry])


def test_the_least_recently_used_entries_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "MOST_BYTES", 3500)
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    for age, name in enumerate("abc"):
        disk.write(tmp_path, name, os.urandom(1000))
        os.utime(next(tmp_path.glob(f"{name}.*")), (age, age))
    disk.read(tmp_path, "a")
    disk.write(tmp_path, "d", os.urandom(1000))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "d", "notes"]


def test_many_small_entries_stay_near_the_limit_with_few_listings(tmp_path, monkeypatch):
    listings, trim = [], disk._trim
    monkeypatch.setattr(disk, "MOST_BYTES", 10**6)
    monkeypatch.setattr(disk, "_trim", lambda folder: listings.append(trim(folder)))
    for number in range(1500):
        disk.write(tmp_path, str(number), os.urandom(1000))
    # A trim is due for a tenth of these, so either bound fails less than once in 10^11 runs.
    assert len(listings) < 300
    assert 0.99e6 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.26e6


def test_no_entry_holds_a_name_or_a_value_of_the_data(here):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {"secret_height": np.float32(REAL[:, 0] + 1234.567), "secret_kind": ["secret_a", "secret_b"] * 25}
    )
    model = lm.Mixture(lm.Product([("secret_height", lm.Gaussian()), ("secret_kind", lm.Categorical())]), 2)
    quiet_fit(model, frame, restarts=1, method=lm.EM()).update(frame).predict(frame)
    contents = [disk.read(here, entry.stem) for entry in here.iterdir()]
    assert len(contents) >= 7
    for private in b"secret", frame["secret_height"].to_numpy()[:1].tobytes(), Path(__file__).name.encode():
        assert not any(private in content for content in contents)


def test_a_users_code_stays_in_memory(here):
    model = lm.Mixture(Laplace(floor=0.03), 2)
    fit = quiet_fit(model, REAL, restarts=1, max_iter=2)
    assert np.isfinite(fit.log_prob(REAL)).all()
    assert not list(here.iterdir())


def scored(k):
    return lm.KMeans(k).predict(lm.KMeansParams(np.arange(k)[:, None]), [0.0, 99.0]).tolist()


@pytest.mark.usefixtures("own_programs")
def test_a_process_keeps_only_so_many_programs_and_evicts_none_of_the_users(monkeypatch, compilations):
    monkeypatch.setattr(memory, "MOST_PROGRAMS", 8)
    users = jax.jit(lambda x: x + 1)
    users(1.0)
    assert [scored(k) for k in range(2, 14)] == [[0, k - 1] for k in range(2, 14)]
    compilations.clear()
    assert (float(users(1.0)), scored(13), compilations) == (2, [0, 12], [])
    assert (scored(2), compilations) == ([0, 1], ["jit(score_blocks)"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings")
def test_an_evicted_program_gives_its_memory_mappings_back():
    body = """
from latentmix.numerics.programs import memory
memory._SHARE_OF_MAPPINGS, memory._FEWEST_PROGRAMS, memory._SECONDS_BETWEEN_COUNTS, result = 0, 2, 0, []
for k in range(2, 30):
    lm.KMeans(k).predict(lm.KMeansParams(x[:k]), x)
    with open("/proc/self/maps") as maps:
        result.append(len(maps.readlines()))
"""
    mappings = process("off", body).result
    assert mappings[-1] - mappings[9] < 4 * (mappings[1] - mappings[0])


class Terminal(io.StringIO):
    def isatty(self):
        return True


X = clusters(rows=60)[0]
WAITS = {
    "compiling": (lambda: scored(41), "latentmix"),
    "select": (lambda: lm.select(KEY, [mixture("diag", k) for k in (2, 3)], X, restarts=2), "2 of 2 models"),
    "bootstrap": (lambda: lm.bootstrap(KEY, quiet_fit(lm.KMeans(3), X, restarts=2), X, n=4), "4 of 4 refits"),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_long_wait_shows_progress_in_a_terminal(name, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(waiting, "_LONG_SECONDS", -1)
    call, text = WAITS[name]
    call()
    assert text in sys.stderr.getvalue()


def test_this_jax_knows_the_options_for_a_gpu():
    assert jax.jit(lambda x: x + 1, compiler_options=compiling._GPU_OPTIONS)(np.float32(1)) == 2
