"""Stopping a compiled program with a message."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from jaxsparse._core.compat import callbacks_block_the_cache
from jaxsparse._core.sharding import mesh_of
from jaxsparse._core.xla import anywhere, device_count


def require_none(
    faults: Mapping[str, jax.Array], message: str, spare_cache: bool, when: Any = True
) -> jax.Array:
    """Raises at run time if a fault is flagged, with the flagged keys at the `{}` of `message`.

    Flags count only `when` that holds, which under `vmap` differs between members.

    Returns whether all is well, since the error cannot always be raised: a runtime may swallow it,
    an exported program cannot call back, and with `spare_cache` neither does one that would
    otherwise miss the persistent compilation cache. The caller then turns its results to NaN.
    """
    flags = jnp.array(list(faults.values()), bool) & when
    options = {"names": tuple(faults), "message": message, "spare_cache": spare_cache}
    return jax.lax.cond(
        anywhere(flags.any()),
        lambda: _alarm.bind(flags, mesh=mesh_of(flags), **options),
        lambda: jnp.bool(True),
    )


def require_none_when(
    due: jax.Array, faults: Callable[[], Mapping[str, jax.Array]], message: str, spare_cache: bool
) -> jax.Array:
    """`require_none`, for faults that cost too much to look for on every step."""

    def inspect() -> jax.Array:
        return require_none(faults(), message, spare_cache, when=due)

    return jax.lax.cond(anywhere(due), inspect, lambda: jnp.bool(True))


def _raise(flags: Iterable[Any], names: tuple[str, ...], message: str) -> Any:
    faulty = [name for name, flag in zip(names, flags) if flag]
    more = f" and {len(faulty) - 5} more" if len(faulty) > 5 else ""
    raise RuntimeError("jaxsparse: " + message.replace("{}", "; ".join(faulty[:5]) + more))


def _lower(
    context: mlir.LoweringRuleContext, flags: Any, *, mesh: Any, spare_cache: bool, **text: Any
) -> Any:
    exporting = context.module_context.lowering_parameters.for_export
    if exporting or (spare_cache and callbacks_block_the_cache()):
        return [mlir.ir_constant(np.False_)]

    # A callback runs on one device, and the others would wait for it in their next collective.
    # Under `shard_map` it runs on all of them, so that they raise together. So does a
    # `buffer_callback`, which needs no mesh, but a TPU has none and a GPU's cannot read the flags.
    result = jax.ShapeDtypeStruct((), bool)
    call: Any = functools.partial(
        jax.pure_callback, lambda x: _raise(np.asarray(x), **text), result
    )
    if mesh is not None and not mesh.are_all_axes_manual:
        axes, whole = set(mesh.axis_names) - set(mesh.manual_axes), PartitionSpec()
        call = jax.shard_map(call, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=axes)
    elif (device_count(context) or 1) > 1 and "tpu" not in context.module_context.platforms:
        message = text["message"].replace("{}", "one of these holds: {}")
        call = buffer_callback(
            lambda *_: _raise(itertools.repeat(True), text["names"], message), result
        )
    return mlir.lower_fun(call, multiple_results=False)(context, flags)


def _batch(inputs: list[jax.Array], axes: list[int], **options: Any) -> tuple[jax.Array, None]:
    return _alarm.bind(inputs[0].any(axes[0]), **options), None


# A primitive, because only its lowering knows the devices, and whether the program is exported.
_alarm = Primitive("jaxsparse_alarm")
_alarm.def_impl(lambda flags, names, message, **_: _raise(flags, names, message))
_alarm.def_abstract_eval(lambda flags, **_: jax.core.ShapedArray((), np.bool_))
batching.primitive_batchers[_alarm] = _batch
mlir.register_lowering(_alarm, _lower)
