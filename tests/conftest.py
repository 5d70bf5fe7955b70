"""Most of a test's time is compilation, so the suite compiles quickly, and only once."""

import gc
import itertools
import os
import pathlib

import jax
import pytest

# These change how machine code is made, and leave XLA's own passes as they are.
QUICK_CODE = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
QUICK_CODE.append("--xla_cpu_parallel_codegen_split_count=1")
if jax.__version_info__ < (0, 8):  # later versions have only the slower emitters
    QUICK_CODE.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_CODE))
os.environ["PYTHONPATH"] = str(pathlib.Path(__file__).parents[1])  # for subprocesses

jax.config.update("jax_num_cpu_devices", 8)

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 20)  # tracing makes many objects, and the default spends long on them

_finished = itertools.count(1)


def pytest_configure(config):
    """Workers and later runs share their compiled programs, in pytest's cache folder."""
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def free_compiled_programs():
    """Each holds memory mappings, of which a process may have only so many."""
    yield
    if next(_finished) % 50 == 0:
        jax.clear_caches()


@pytest.fixture
def without_persistent_cache():
    """On older JAX, `enforce` gives up its error message to stay in that cache."""
    jax.config.update("jax_enable_compilation_cache", False)
    yield
    jax.config.update("jax_enable_compilation_cache", True)
