"""One of the two workers of `test_two_processes`: `python two_processes.py KIND PORT RANK`."""

import pathlib
import sys

import jax

if __name__ == "__main__":
    kind, port, rank = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    sys.path.append(str(pathlib.Path(__file__).parents[1]))

    import numpy as np
    import optax
    import pytest
    from helpers import like, normal, run, stepper
    from jax.experimental.multihost_utils import process_allgather
    from table import TABLE

    import jaxsparse

    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))

    def spread(tree):
        return jax.device_put(jax.device_get(tree), jax.NamedSharding(mesh, jax.P(None, "x")))

    start, tx = {"kernel": normal((16, 16))}, TABLE[kind](optax.sgd(0.125, 0.5))
    expected, expected_state = run(tx, start, 4)[-1]
    params, state = run(tx, spread(start), 4, grads=lambda p, i: spread(like(p, i)))[-1]
    np.testing.assert_array_equal(
        process_allgather(params, tiled=True)["kernel"], expected["kernel"]
    )
    for name, mask in process_allgather(jaxsparse.masks(state), tiled=True).items():
        np.testing.assert_array_equal(mask, jaxsparse.masks(expected_state)[name])

    step = jax.jit(stepper(tx, "bare"))
    if kind != "compact":  # whose very first bare step is refused
        _, state = jax.block_until_ready(step(params, state, params))
    with pytest.raises(Exception, match=r"jaxsparse\.enforce"):
        jax.block_until_ready(step(spread(like(start, 9)), state, params))
    print("equal, and loud", flush=True)
