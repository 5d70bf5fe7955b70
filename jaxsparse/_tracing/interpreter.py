"""Running a model's program one operation at a time, past a handler that may take any over."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxsparse._core.compat import bind, inner_jaxprs
from jaxsparse._core.trees import PyTree, arrays, put
from jaxsparse._tracing.weight import Weight, dense, follow

_PLAIN_CALLS, _REMATS = ("jit", "closed_call"), ("remat2", "checkpoint")
CALLS = _PLAIN_CALLS + _REMATS  # a weight is followed in, and out again
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


class Operation(NamedTuple):
    """One operation of a program, about to run."""

    eqn: Any  # of a jaxpr
    inputs: list[Any]  # arrays and `Weight`s
    repeats: int  # how often the scans around it run it

    @property
    def name(self) -> str:
        """The name of its primitive, such as `dot_general`."""
        return self.eqn.primitive.name

    def run(self) -> list[Any]:
        """Its outputs, computed as written."""
        return bind(self.eqn, [dense(value) for value in self.inputs])


Handler = Callable[[Operation], Sequence[Any] | None]


def interpret(
    function: Callable[..., Any],
    handler: Handler,
    names: Collection[str],
    *,
    flatten: bool = False,
    everywhere: bool = False,
) -> Callable[..., Any]:
    """`function(params, *args, **kwargs)`, with each operation offered to `handler` first.

    Args:
      function: any JAX function whose first argument is the parameters.
      handler: returns an operation's outputs, or None to leave the operation as it is.
      names: the parameters to follow. They reach the handler as `Weight`s.
      flatten: inlines calls, and drops `remat` and custom derivatives, wherever a followed weight
        goes, and unrolls such scans. Layers of a stack then have plain integers as indices.
      everywhere: also enters the parts of the program that no followed weight reaches.

    Returns:
      A function with the arguments and results of `function`.
    """

    @functools.wraps(function)
    def interpreted(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        followed = {name: leaf for name, leaf in arrays(params).items() if name in names}

        def of_weights(*weights: Any) -> Any:
            return function(put(params, dict(zip(followed, weights))), *args, **kwargs)

        program, result = jax.make_jaxpr(of_weights, return_shape=True)(*followed.values())
        weights = [Weight.stored(name, leaf) for name, leaf in followed.items()]
        outputs = _Interpreter(handler, flatten, everywhere).arrays(program, weights)
        return jax.tree.unflatten(jax.tree.structure(result), outputs)

    return interpreted


@dataclasses.dataclass(frozen=True)
class _Interpreter:
    handler: Handler
    flatten: bool
    everywhere: bool
    repeats: int = 1

    def arrays(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        return [dense(value) for value in self.evaluate(program, inputs)]

    def evaluate(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of a jaxpr, closed or not."""
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs]))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

        for eqn in jaxpr.eqns:
            operation = Operation(eqn, read(eqn.invars), self.repeats)
            outputs = self.handler(operation)
            if outputs is None:
                outputs = self.as_written(operation)
            values.update(zip(eqn.outvars, outputs))
        return read(jaxpr.outvars)

    def as_written(self, operation: Operation) -> Sequence[Any]:
        has_weight = any(isinstance(value, Weight) for value in operation.inputs)
        enter = _ENTER.get(operation.name)
        if enter and (has_weight or self.everywhere):
            with operation.eqn.ctx.manager:
                return enter(self, operation)
        outputs = operation.run()
        if has_weight:
            return [follow(operation.eqn, operation.inputs, output) for output in outputs]
        return outputs

    def call(self, operation: Operation) -> list[Any]:
        parameters = operation.eqn.params
        return self.evaluate(parameters.get("jaxpr") or parameters["call_jaxpr"], operation.inputs)

    def remat(self, operation: Operation) -> list[Any]:
        if self.flatten:
            return self.call(operation)
        parameters = operation.eqn.params
        return jax.checkpoint(
            lambda: self.call(operation),
            prevent_cse=bool(parameters["prevent_cse"]),
            policy=parameters["policy"],
        )()

    def custom_derivative(self, operation: Operation) -> list[Any]:
        """The function is interpreted, and its derivative is the user's own, as written."""
        if self.flatten:
            return self.call(operation)
        followed: list[Any] = []

        @jax.custom_jvp
        def function(*values: Any) -> list[Any]:
            inputs = list(map(_with_value, operation.inputs, values))
            followed[:] = self.call(operation._replace(inputs=inputs))
            return [dense(output) for output in followed]

        def as_written(*values: Any) -> list[Any]:
            return bind(operation.eqn, values)

        function.defjvp(lambda values, tangents: jax.jvp(as_written, values, tangents))
        outputs = function(*map(dense, operation.inputs))
        # A weight that comes out again, as from a straight-through rounding, keeps its axes.
        for i, inner in enumerate(followed):
            if isinstance(inner, Weight):
                indices = (0,) * len(inner.indices)
                outputs[i] = dataclasses.replace(inner, indices=indices).changed(outputs[i])
        return outputs

    def cond(self, operation: Operation) -> list[Any]:
        if operation.eqn.params.get("branches_platforms"):  # chosen when the program is lowered
            return operation.run()
        index, *inputs = operation.inputs
        programs = operation.eqn.params["branches"]
        return jax.lax.switch(index, [functools.partial(self.arrays, p, inputs) for p in programs])

    def while_loop(self, operation: Operation) -> list[Any]:
        parameters, inputs = operation.eqn.params, operation.inputs
        first = parameters["cond_nconsts"]
        second = first + parameters["body_nconsts"]
        return jax.lax.while_loop(
            lambda carry: self.arrays(parameters["cond_jaxpr"], inputs[:first] + carry)[0],
            lambda carry: self.arrays(parameters["body_jaxpr"], inputs[first:second] + carry),
            [dense(value) for value in inputs[second:]],
        )

    def scan(self, operation: Operation) -> list[Any]:
        eqn, inputs = operation.eqn, operation.inputs
        length, reverse = eqn.params["length"], eqn.params["reverse"]
        # JAX versions record the three kinds of input differently, but the ranks show them.
        body: Any = next(inner_jaxprs(eqn))
        inner_inputs = body.invars[len(body.invars) - len(eqn.invars) :]
        whole = sum(a.aval.shape == b.aval.shape for a, b in zip(eqn.invars, inner_inputs))
        carried = sum(a.aval.shape == b.aval.shape for a, b in zip(eqn.outvars, body.outvars))
        constants, stacks = inputs[: whole - carried], inputs[whole:]
        carry = [dense(value) for value in inputs[whole - carried : whole]]
        unrolled = self.flatten and length > 0
        inner = self if unrolled else dataclasses.replace(self, repeats=self.repeats * length)

        def step(carry: list[Any], place: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
            index, rows = place
            layers = [
                stack.at(0, index, row) if isinstance(stack, Weight) else row
                for stack, row in zip(stacks, rows)
            ]
            outputs = inner.arrays(eqn.params["jaxpr"], constants + carry + layers)
            return outputs[:carried], outputs[carried:]

        values = [dense(stack) for stack in stacks]
        if not unrolled:
            places, unroll = (jnp.arange(length), values), eqn.params["unroll"]
            carry, results = jax.lax.scan(step, carry, places, reverse=reverse, unroll=unroll)
            return carry + results
        rows: list[Any] = [None] * length
        for index in reversed(range(length)) if reverse else range(length):
            carry, rows[index] = step(carry, (index, [value[index] for value in values]))
        return carry + [jnp.stack(column) for column in zip(*rows)]


def _with_value(old: Any, value: Any) -> Any:
    return dataclasses.replace(old, value=value) if isinstance(old, Weight) else value


_ENTER: dict[str, Callable[[_Interpreter, Operation], list[Any]]] = {
    **dict.fromkeys(_PLAIN_CALLS, _Interpreter.call),
    **dict.fromkeys(_REMATS, _Interpreter.remat),
    **dict.fromkeys(CUSTOM_DERIVATIVES, _Interpreter.custom_derivative),
    "cond": _Interpreter.cond,
    "while": _Interpreter.while_loop,
    "scan": _Interpreter.scan,
}
