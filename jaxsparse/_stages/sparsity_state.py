"""The state of `sparsify`, and what its masks ask of the weights."""

import collections
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core.layout_options import LayoutOptions
from jaxsparse._core.reductions import any_of
from jaxsparse._core.trees import Arrays, PyTree, arrays, listing
from jaxsparse._core.xla import anywhere
from jaxsparse._numerics import mask_bits
from jaxsparse._stages.interface import Constraint, StageState
from jaxsparse._stages.stored import Settings, check_fit, read_settings


# The second half of a step sees only states, and needs two traits of the algorithms. They travel
# as the type of the empty node under the settings, which no checkpoint library records.
class ChangesMasks(optax.MaskedNode):
    """Some rule has more masks than its first."""


class ReadsGradients(ChangesMasks):
    """Some rule chooses them by the gradient."""


@dataclasses.dataclass
class Mask(Constraint):
    """Pruned weights are zero. Under straight-through they are carried in `residual`."""

    bits: jax.Array
    updated: jax.Array
    residual: jax.Array | None = None

    @property
    def keep(self) -> jax.Array:
        """Where the weight may be non-zero. A newly grown one starts from zero."""
        if self.residual is not None:
            return mask_bits.kept(self.bits)
        return mask_bits.kept_throughout(self.bits, self.updated)

    def project(self, total: jax.Array, origin: jax.Array | None) -> jax.Array:
        return jnp.where(self.keep, total, 0)

    def steer(self, update: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.where(self.keep, update, -weight)

    def split(self, rest: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(self.keep, 0, rest), jnp.where(self.keep, rest, 0)

    def restrict_copy(self, copy: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.where(self.keep, copy, 0)


class MaskedState(StageState):
    """What the states of `sparsify` and `compact` share."""

    __slots__ = ()
    kind, order = "sparsify", 1

    def bits(self) -> Arrays:
        """The mask bits of each masked parameter, in its shape."""
        raise NotImplementedError

    def masks(self) -> Arrays:
        """True where a weight is kept."""
        return {name: mask_bits.kept(bits) for name, bits in self.bits().items()}

    def taken(self) -> Arrays:
        return arrays(self.sparsity.codes)

    def constraints(self, weights: Arrays) -> dict[str, Any]:
        bits, hidden = self.bits(), self.hidden()
        check_fit(bits, weights)
        return {name: Mask(bits[name], self.sparsity.updated, hidden.get(name)) for name in bits}

    def describe(self, weights: Arrays) -> dict[str, dict[str, Any]]:
        """Each parameter's `mask`, `layout`, `rule` and `target`, and its rule's settings."""
        masks, sparsity = self.masks(), self.sparsity
        check_fit(masks, weights)
        owners, facts = dict(zip(sorted(masks), sparsity.owners.tolist())), {}
        for i, (rule, target) in enumerate(zip(sparsity.rules(), sparsity.targets.tolist())):
            names = [name for name, owner in owners.items() if owner == i]
            for name, layout in LayoutOptions.restored(rule).resolve(names, weights).items():
                own = {"mask": masks[name], "layout": layout, "rule": i, "target": target}
                facts[name] = rule | own
        return facts

    def faults(self, weights: Arrays) -> Arrays:
        bits = self.bits()
        check_fit(bits, weights)
        return {
            f"pruned weights of {name!r} are not zero": _revived(weights[name], bits[name])
            for name in bits
        }


@jax.jit
def _revived(weight: jax.Array, bits: jax.Array) -> jax.Array:
    return any_of((jnp.abs(weight) > 0) & ~mask_bits.kept(bits))


class _Fields(NamedTuple):
    settings: Settings
    settled: jax.Array | None
    checksum: jax.Array
    step: jax.Array
    updated: jax.Array  # whether this step recomputed a mask
    seeds: jax.Array  # for each rule
    rounds: jax.Array  # for each rule: mask updates since `init`
    targets: jax.Array  # for each rule: the level of its last mask update
    owners: jax.Array  # for each masked parameter, in order of name: its rule
    codes: PyTree  # see `mask_bits`
    residual: PyTree  # the pruned weights under straight-through


class _Methods(MaskedState):
    __slots__ = ()
    settings: Any
    tracked: Any = None

    @property
    def sparsity(self) -> Any:  # type: ignore[override]
        return self

    @property
    def changes_masks(self) -> bool:
        """Whether some rule has more masks than its first."""
        return isinstance(next(iter(self.settings.values())), ChangesMasks)

    @property
    def reads_gradients(self) -> bool:
        """Whether some rule chooses masks by the gradient."""
        return isinstance(next(iter(self.settings.values())), ReadsGradients)

    def rules(self) -> list[dict[str, Any]]:
        """The settings of each rule."""
        return read_settings(self.settings)["rules"]

    def bits(self) -> Arrays:
        return self.taken()

    def looks_wrong(self, weights: Arrays) -> Any:
        bits = self.bits()
        check_fit(bits, weights)
        if not bits:
            return False
        name = max(bits, key=lambda name: bits[name].size)
        corner = (slice(0, 32),) * bits[name].ndim
        return _revived(weights[name][corner], bits[name][corner])

    def hidden(self) -> Arrays:
        return arrays(self.residual)

    def fixed(self, weights: Arrays) -> tuple[str, Arrays]:
        names = self.hidden()
        words = f"ste has lost the pruned values of some of {listing(names)}"
        return words, {name: weights[name] for name in names}


class SparsityState(_Fields, _Methods):  # type: ignore[misc]
    """The state of `sparsify` and of every sparsity algorithm."""

    __slots__ = ()


_FieldsAndTracked: Any = collections.namedtuple("_Fields", [*_Fields._fields, "tracked"])  # type: ignore[misc]


class TrackingState(_FieldsAndTracked, _Methods):
    """The state where some rule has `track`. Its last field is what that function returned."""

    __slots__ = ()


def masks_are_new(states: list[Any]) -> jax.Array:
    """Whether a pruned position may still hold something: on the first step, or an update step."""
    flags = [jnp.logical_or(s.sparsity.updated, jnp.less_equal(s.sparsity.step, 1)) for s in states]
    return anywhere(jnp.array(flags).any())
