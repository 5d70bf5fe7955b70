"""An algorithm as data: a function from a `Layer` to its next mask, and a few traits."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxsparse._core.schedules import Scalar
from jaxsparse._core.trees import Arrays


class Layer(NamedTuple):
    """One parameter, as an `update_mask`, `score`, `track` or `init_method` function sees it.

    Attributes:
      weights: the weights, zero where pruned. Under `ste`, the dense weights.
      grads: the unmasked gradient. None at `init`, and in `prune` without `grads`.
      mask: True where a weight is kept now.
      count: how many weights to keep, for a function that builds the mask itself.
      sparsity: the level at this step.
      step: 0 at `init`, n in the n-th `update`.
      key: a PRNG key that depends on the seed, the parameter's name and the step alone.
      noise: random scores in [1, 2), one for each block or channel, and cheaper than `key`.
      state: what `track` last returned, starting as float32 zeros. None without `track`.

    Example:
      >>> import jax.numpy as jnp, jaxsparse
      >>> def most_positive(layer: Layer):
      ...     return layer.weights
      >>> jaxsparse.prune(jnp.array([[-9.0, 1.0]]), 0.5, score=most_positive).tolist()
      [[0.0, 1.0]]
    """

    weights: jax.Array
    grads: jax.Array | None
    mask: jax.Array
    count: Any  # type: ignore[assignment]
    sparsity: Scalar
    step: jax.Array
    key: jax.Array
    noise: jax.Array
    state: Any = None


Chooser = Callable[[Layer], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Algorithm:
    """How masks are chosen. Nothing goes by `name`, which is for reports and stored states.

    What `update_mask` reads and returns is not declared, but traced: see `traits`.
    """

    name: str
    update_mask: Chooser | None = None  # None if the first mask stays
    first_mask: str | Chooser = "random"  # unless the user gives an `init_method`
    prefers_kept: bool = False  # a pruned weight ranks below every kept one
    straight_through: bool = False  # pruned weights go on training, hidden in the state
    track: Chooser | None = None
    scores: Arrays | None = None  # computed elsewhere; they arrive as `Layer.state`


DENSE = Algorithm("dense")
