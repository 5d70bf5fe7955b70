import itertools

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

_finished = itertools.count(1)


@pytest.fixture(autouse=True)
def free_compiled_programs():
    """Each holds memory mappings, of which a process may have only so many."""
    yield
    if next(_finished) % 25 == 0:
        jax.clear_caches()
