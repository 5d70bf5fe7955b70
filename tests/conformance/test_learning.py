"""Every optimizer, under every stage, learns about as well as Adam does there, or is refused."""

import functools
import inspect

import jax
import numpy as np
import optax
import pytest
from helpers import highest, normal, stepper
from optax import contrib

import jaxsparse

STEPS, RATES = 600, np.float32([1e-4, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1, 10])
X = normal((128, 16))
TRUE = normal((16, 8), 1) * highest(normal((16, 8), 2), 32)
START = {"kernel": 0.5 * TRUE + 0.3 * normal((16, 8), 3)}


def loss(params):
    return optax.l2_loss(X @ params["kernel"], X @ TRUE).mean()


one_example = optax.stateless_with_tree_map(lambda grad, _: grad[None])


def adversary():
    return optax.chain(contrib.normalize(), optax.sgd(0.01))


def takes_a_rate(function):
    return (
        inspect.isfunction(function) and "learning_rate" in inspect.signature(function).parameters
    )


FOUND = [*inspect.getmembers(optax, takes_a_rate), *inspect.getmembers(contrib, takes_a_rate)]
OPTIMIZERS = {
    name: lambda rate, make=make: make(learning_rate=rate)
    for name, make in FOUND
    if not name.startswith(("_", "scale_by")) and name != "optimistic_adam"  # see its _v2
} | {
    "cocob": lambda rate: contrib.cocob(),
    "dpsgd": lambda rate: optax.chain(one_example, contrib.dpsgd(rate, 10.0, 1e-4, 0)),
    "lbfgs": lambda rate: optax.lbfgs(),
    "mechanize": lambda rate: contrib.mechanize(optax.adam(rate), weight_decay=0),
    "noisy_sgd": lambda rate: optax.noisy_sgd(rate, 1e-4, key=0),
    "polyak_sgd": optax.polyak_sgd,
    "sam": lambda rate: contrib.sam(optax.adam(rate), adversary()),
    "opaque_sam": lambda rate: contrib.sam(optax.adam(rate), adversary(), opaque_mode=True),
    "schedule_free": lambda rate: contrib.schedule_free(optax.adam(rate, b1=0), rate),
}

UPDATE = {"freq": 25, "stop": 400}
STAGES = {
    "static": jaxsparse.static(0.5, init_method="topk"),
    "gmp": jaxsparse.gmp({"type": "cubic", "final": 0.5, "end": 300}, UPDATE),
    "rigl": jaxsparse.rigl(0.5, UPDATE),
    "ste": jaxsparse.ste(0.5),
    "ste_enforced": jaxsparse.ste(0.5),
    "selective": jaxsparse.selective_grad(init_method=lambda w: abs(w) > 0.1),
    "compress": jaxsparse.compress("mx8", None),
    "compact": jaxsparse.rigl(0.5, UPDATE),
}
DECAYING = "adamw adamaxw nadamw adan lamb lion adafactor ademamix simplified_ademamix muon acprop"
DECAYING += " signum galore sophia"
SCHEDULE_FREE = "schedule_free schedule_free_adamw schedule_free_sgd"
REFUSED = {
    "ste": f"{DECAYING} {SCHEDULE_FREE} sam cocob madgrad prodigy dog dowg mechanize lbfgs",
    "ste_enforced": f"{SCHEDULE_FREE} sam",
    "compress": "sam",
    "compact": "adafactor muon noisy_sgd rprop sm3 cocob acprop adabelief galore lbfgs sophia "
    "dadapt_adamw momo momo_adam prodigy mechanize opaque_sam dpsgd",
}


@functools.cache
def final_loss(name, stage):
    """The lowest over the learning rates, as a share of the first loss."""

    def train(rate):
        combine = jaxsparse.compact if stage == "compact" else optax.chain
        tx = combine(STAGES[stage], OPTIMIZERS[name](rate))

        def step(carry, _):
            value, grads = jax.value_and_grad(loss)(carry[0])
            extra = {} if name == "sam" else {"value": value}
            if name == "lbfgs":
                extra |= {"grad": grads, "value_fn": loss}
            if name == "sophia":
                extra = {"obj_fn": loss}
            if name == "opaque_sam":
                extra = {"grad_fn": lambda params, _: jax.grad(loss)(params)}
            entrance = "enforce" if stage == "ste_enforced" else "apply_updates"
            return stepper(tx, entrance, **extra)(*carry, grads), value

        return jax.lax.scan(step, jaxsparse.apply_masks(START, tx.init(START)), length=STEPS)[1]

    losses = np.nan_to_num(jax.jit(lambda: jax.lax.map(train, RATES))(), nan=np.inf)
    stable = losses.max(1) < 1e3 * loss(START)
    return np.min(losses[stable, -20:].mean(1), initial=np.inf) / loss(START)


QUICK = [("acprop", "rigl"), ("sam", "compress"), ("cocob", "ste"), ("cocob", "ste_enforced")]
TABLE = [(name, stage) for stage in STAGES for name in OPTIMIZERS]


@pytest.mark.parametrize(
    ("name", "stage"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in TABLE],
)
def test_learns_or_is_refused(name, stage):
    if name in REFUSED.get(stage, "").split():
        with pytest.raises(ValueError, match="optimizer"):
            final_loss(name, stage)
    else:
        assert final_loss(name, stage) < final_loss("adam", stage) + 0.08
