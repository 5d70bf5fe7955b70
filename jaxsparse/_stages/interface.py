"""What every stage offers to the rest of the package. A new stage subclasses these two."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._core.trees import Arrays, put


class Constraint:
    """What one stage asks of one parameter after a step. By default, nothing.

    The second half of a step computes, with each parameter's constraints in order:

        total = weight + residuals + allow(update)
        weight = project(total)
        residuals = split(total - weight)
    """

    residual: jax.Array | None = None  # what earlier projections removed, if the stage carries it

    def allow(self, update: jax.Array) -> jax.Array:
        """The part of the optimizer's update that may be applied."""
        return update

    def project(self, total: jax.Array, origin: jax.Array | None) -> jax.Array:
        """The nearest allowed weight. Where `origin` is given, it must be `origin + an update`."""
        return total

    def steer(self, update: jax.Array, weight: jax.Array) -> jax.Array:
        """The update that leads to the projected weight, where no residual is carried."""
        return update

    def split(self, rest: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What the projections removed, as this one's part and that of the later ones."""
        return jnp.zeros_like(rest), rest

    def restrict_copy(self, copy: jax.Array, weight: jax.Array) -> jax.Array:
        """A copy of the weights that an optimizer keeps, made to fit this constraint."""
        return copy


class Enforced(NamedTuple):
    """What stands in `settled` while `enforce` runs a stage, having checked the weights itself."""

    weights: Arrays  # those of `hidden`, since the chain's `params` have the hidden ones added


class StageState:
    """The methods of a stage's state, which is a NamedTuple of arrays besides.

    Checkpoints store the fields by name. A field that is shaped like the parameters holds
    `optax.MaskedNode` where it has nothing to say. Two fields are for the check, in `check`:
    `settled`, and `checksum`.
    """

    __slots__ = ()

    kind: ClassVar[str]  # the name in messages; two stages of one kind cannot share a parameter
    order: ClassVar[int]  # when its constraints apply; later ones win
    sparsity: Any = None  # the `SparsityState`, in a stage that has masks
    residual: Any = None  # what its constraints carry over
    settled: Any = None
    checksum: Any = None

    @property
    def is_enforced(self) -> bool:
        """Whether `enforce` is running the stage."""
        return isinstance(self.settled, Enforced)

    def taken(self) -> Arrays:
        """One array for each parameter that the stage acts on."""
        raise NotImplementedError

    def constraints(self, weights: Arrays) -> dict[str, Constraint]:
        """What it asks of those parameters."""
        raise NotImplementedError

    def describe(self, weights: Arrays) -> dict[str, dict[str, Any]]:
        """Facts about each of those parameters, for reports and files."""
        raise NotImplementedError

    def faults(self, weights: Arrays) -> Arrays:
        """Flags, each under the words for it, for constraints that `weights` break."""
        return {}

    def looks_wrong(self, weights: Arrays) -> Any:
        """Whether there are `faults` in a sample that is small enough to read on every step."""
        return False

    def fixed(self, weights: Arrays) -> tuple[str, Arrays]:
        """Values that only the second half of a step may change, and the words for that fault."""
        return "", {}

    def with_residuals(self, residuals: Arrays) -> Any:
        """The state after the second half of a step."""
        state: Any = self
        return state._replace(residual=put(self.residual, residuals)) if residuals else self

    def hidden(self) -> Arrays:
        """Weights that go on training out of sight, and that the optimizer has to see."""
        return {}

    def apply_alone(self, weights: Arrays, updates: dict[str, Any]) -> Arrays:
        """New weights for parameters with no other stage, where this one has a faster way."""
        return {}

    def unpacked(self, updates: dict[str, Any]) -> Arrays:
        """Those of `updates` that this stage has packed, in the parameters' shapes."""
        return {}

    def replace(self, **values: Any) -> Any:
        """The state with other scalars, which stay in the boxes that NNX puts them in."""
        return put(self, values, is_leaf=lambda node: isinstance(node, Enforced))


def is_stage(node: Any) -> bool:
    """Whether `node` is the state of a jaxsparse transformation."""
    return isinstance(node, StageState)
