"""Batches on their way through a program, all held at the same operation."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxsparse._calibration.layers import Layers
from jaxsparse._calibration.program import Program, variables
from jaxsparse._core.trees import Arrays

# `evaluate(wanted, nudges)` gives the values of some variables on one batch. `nudges` are added to
# the results of the products at their positions, so that one can differentiate by those results.
Evaluate = Callable[[Sequence[core.Var], Mapping[int, jax.Array]], list[jax.Array]]


class Stream:
    """One version of the model, such as the dense one, running on batches of one shape."""

    def __init__(
        self,
        program: Program,
        weights: Arrays,
        batches: Iterable[Sequence[jax.Array]],
        matrices: Callable[[Layers], jax.Array],
        compiled: dict[str, Any],
    ) -> None:
        self.program, self.matrices, self.compiled = program, matrices, compiled
        self.given = program.constants | {v: weights[name] for name, v in program.weights.items()}
        self.held = [dict(zip(program.inputs, batch)) for batch in batches]
        self.position = 0

    def advance(self, position: int) -> None:
        """Runs the operations ahead of `position`, and keeps only what later ones read."""
        program = self.program
        made = [v for eqn in program.eqns[self.position : position] for v in eqn.outvars]
        live = {v for v in [*self.held[0], *made] if program.last_read.get(v, -1) >= position}
        new = [v for v in made if v in live and v in program.varying]
        results = self.values(new)
        for i, values in enumerate(results):
            kept = {v: value for v, value in self.held[i].items() if v in live}
            self.held[i] = kept | dict(zip(new, values))
        self.position = max(position, self.position)

    def values(self, wanted: Sequence[core.Var]) -> Iterator[list[jax.Array]]:
        """The values of some variables that lie ahead, for each batch."""
        return self.map(lambda evaluate, _: evaluate(wanted, {}), wanted, itertools.repeat(()))

    def map(
        self,
        function: Callable[[Evaluate, Any], Any],
        wanted: Sequence[core.Var],
        arguments: Iterable[Any],
    ) -> Iterator[Any]:
        """`function(evaluate, argument)` for each batch, compiled. It may evaluate the `wanted`."""
        program = self.program
        positions = program.needed(wanted, self.held[0])
        moving = [i for i in positions if program.eqns[i].outvars[0] in program.varying]
        read = [v for i in moving for v in variables(program.eqns[i].invars)] + list(wanted)
        read = list(dict.fromkeys(read))
        held = [v for v in read if v in self.held[0]]
        # What no batch affects is computed out here, such as one layer's slice of the stacked
        # biases. Inside, its index would give each block a program of its own to compile.
        fixed = [v for v in read if v not in program.varying]
        constants = program.run(program.needed(fixed), self.given)
        products = [program.layers_at[i] for i in moving if i in program.layers_at]
        matrices = {layers: self.matrices(layers) for layers in products}
        shared = [constants[v] for v in fixed], list(matrices.values())

        def on_batch(shared: Any, values: list[jax.Array], argument: Any) -> Any:
            known = dict(zip([*fixed, *held], [*shared[0], *values]))
            matrix_of = dict(zip(matrices, shared[1]))

            def evaluate(wanted: Sequence[core.Var], nudges: Mapping[int, Any]) -> list[jax.Array]:
                def product(position: int, rows: jax.Array) -> jax.Array:
                    matrix = matrix_of[program.layers_at[position]]
                    result = rows.astype(jnp.float32) @ matrix.astype(jnp.float32)
                    return result + nudges[position] if position in nudges else result

                found = program.run(program.needed(wanted, known), known, product)
                return [found[variable] for variable in wanted]

            return function(evaluate, argument)

        run = None
        for batch, argument in zip(self.held, arguments):
            inputs = shared, [batch[v] for v in held], argument
            run = run or self._compile(on_batch, inputs)
            yield run(*inputs)

    def _compile(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        """The blocks of a model lower to the same text, so all of them use the first one's code."""
        jitted = jax.jit(function, keep_unused=True)
        text = jitted.lower(*inputs).as_text()
        if "callback" in text:  # the text does not say which Python function it calls
            return jitted
        return self.compiled.setdefault(text, jitted)
