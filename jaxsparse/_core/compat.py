"""What differs between the supported versions of JAX and Flax, from Colab's to the newest."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.experimental
import optax
from jax.extend import core

# XLA's bfloat16 product on a CPU is twice as fast as its float32 one in JAX 0.12, and not in 0.7.
FAST_BFLOAT16_ON_CPU = jax.__version_info__ >= (0, 8)


def enable_x64(on: bool = True) -> contextlib.AbstractContextManager[Any]:
    """`jax.enable_x64`, which was experimental until JAX 0.8."""
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return home.enable_x64(on)


def inner_jaxprs(eqn: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    """The programs that an operation such as `jit`, `scan` or `cond` holds."""
    home: Any = core if hasattr(core, "jaxprs_in_params") else jax.core
    return home.jaxprs_in_params(eqn.params)


def bind(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Runs one operation of a traced program."""
    options: Any = eqn.primitive.get_bind_params(eqn.params)
    # Older versions return an operation's inner functions apart from its options.
    functions, options = options if isinstance(options, tuple) else ((), options)
    with eqn.ctx.manager:
        outputs = eqn.primitive.bind(*functions, *inputs, **options)
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


class BoxedMaskedNode(optax.MaskedNode):
    """A `MaskedNode` for an NNX variable, which Flax 0.11's optimizer reads with `[...]`."""

    def __getitem__(self, index: Any) -> Any:
        return self


def callbacks_block_the_cache() -> bool:
    """Whether a host callback would keep a program out of a persistent cache that is in use."""
    config: Any = jax.config
    in_use = config.jax_compilation_cache_dir and config.jax_enable_compilation_cache
    return bool(in_use) and jax.__version_info__ < (0, 12)
