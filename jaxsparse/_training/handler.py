"""The handler that gives a loss function's products to a back end, and notes what it did."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.layouts import Layout
from jaxsparse._masks.plan import Plan
from jaxsparse._products import meshes
from jaxsparse._products.choice import Case, Choice, choose
from jaxsparse._products.product import Settings, multiply
from jaxsparse._stages.masked_weights import MaskedWeight
from jaxsparse._tracing.interpreter import CALLS, CUSTOM_DERIVATIVES, Operation
from jaxsparse._tracing.products import Product, products_in
from jaxsparse._tracing.weight import Weight, dense, follow
from jaxsparse._training import operations


class Use(NamedTuple):
    """One product with a masked weight."""

    name: str
    choice: Choice
    layout: Layout | None = None


def is_transposed(layout: Layout) -> bool:
    """Whether the weight is stored with its outputs first. Back ends take it as it is stored."""
    return layout.letters.lstrip("sw").startswith("o")


def as_stored(layout: Layout, matrices: jax.Array) -> jax.Array:
    """A stack of (inputs, outputs) matrices, turned as the back ends take them."""
    return matrices.mT if is_transposed(layout) else matrices


def _turned(layout: Layout, inputs: int, outputs: int) -> tuple[int, int]:
    return (outputs, inputs) if is_transposed(layout) else (inputs, outputs)


@dataclasses.dataclass
class SparseProducts:
    """A handler for `interpret`."""

    masked: Mapping[str, MaskedWeight]
    backend: str
    uses: list[Use] = dataclasses.field(default_factory=list)
    # The weights that may get a gradient at pruned entries, from anything but a sparse product.
    unmasked: set[str] = dataclasses.field(default_factory=set)

    def __call__(self, operation: Operation) -> list[Any] | None:
        weights = [value for value in operation.inputs if isinstance(value, Weight)]
        if not weights or _passes_on(operation):
            return None
        outputs = None
        for product in products_in(operation)[:1]:
            choice = self._choose(product)
            self.uses.append(Use(product.weight.name, choice, product.layout))
            if choice.backend is not None:
                outputs = self._multiply(product, choice)
                other = operation.inputs[1 - product.side]
                weights = [other] if isinstance(other, Weight) else []
        self.unmasked.update(weight.name for weight in weights)
        if operation.name in CUSTOM_DERIVATIVES:
            choice = Choice(None, "it is used under a custom derivative, which runs as written")
            self.uses += [Use(weight.name, choice) for weight in weights]
            return operation.run()
        return outputs

    def _choose(self, product: Product) -> Choice:
        layout, eqn, name = product.layout, product.operation.eqn, product.weight.name
        plan = self.masked[name].plan
        x, weight = dense(product.operation.inputs[1 - product.side]), product.weight.value
        tokens = operations.token_count(product)
        if obstacle := operations.obstacle(product) or meshes.obstacle(x, weight, tokens):
            return Choice(None, obstacle)
        thinnest, densest = _densities(plan, name)
        case = Case(
            tokens=tokens // meshes.devices(x, weight),
            shape=_turned(layout, layout.size("iw"), layout.size("o")),
            # Blocks follow the layout that the sparsifier took, which may not be the model's.
            block=_turned(plan.layouts[name], *plan.rule.pattern.block),
            dtypes=tuple(kind.dtype for kind in operations.types(product)),
            precision=eqn.params["precision"],
            thinnest=thinnest,
            densest=densest,
        )
        return choose(case, self.backend)

    def _multiply(self, product: Product, choice: Choice) -> list[jax.Array]:
        layout, masked = product.layout, self.masked[product.weight.name]
        assert choice.backend is not None
        settings = Settings(
            choice.backend,
            is_transposed(layout),
            operations.types(product)[-1].dtype,
            product.operation.eqn.params["precision"],
            always_complete=masked.needs_whole_gradient is True,
        )

        def operands(product: Product, mask: jax.Array, complete: jax.Array) -> tuple[Any, Any]:
            masks = as_stored(layout, layout.to_matrices(mask))
            own_masks = masks if len(masks) == 1 else masks[product.layers()]
            return (as_stored(layout, operations.matrices(product)), own_masks), complete

        def one(x: jax.Array, own: tuple[jax.Array, jax.Array], complete: jax.Array) -> jax.Array:
            return multiply(settings, x, *own, complete)

        complete = jnp.asarray(masked.needs_whole_gradient)
        return operations.replaced(product, operands, one, masked.mask, complete)


def _densities(plan: Plan, name: str) -> tuple[float | None, float]:
    """The lowest and highest density that a rule plans for a weight's layers, as far as known."""
    rule = plan.rule
    if rule.sparsity.peak is None or rule.start_is_given or rule.distribution == "global":
        return None, 1.0
    densities = np.asarray(plan.counts(rule.sparsity.peak)[name]) / plan.grids[name].size
    return float(densities.min()), 1.0 if rule.sparsity.constant is None else float(densities.max())


def _passes_on(operation: Operation) -> bool:
    """Whether all that the operation does with a weight is to move or cast it."""
    if operation.name in CALLS:
        return True
    outputs = operation.eqn.outvars
    followed = len(outputs) == 1 and follow(operation.eqn, operation.inputs, outputs[0].aval)
    return isinstance(followed, Weight) and followed.intact
