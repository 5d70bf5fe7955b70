"""GPT-2, on weights with Hugging Face's names. Its matrices are (inputs, outputs)."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.trees import Arrays
from jaxsparse.models._attention import causal_attention

SUPPORTED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


@jax.numpy_rank_promotion("allow")
def forward(config: dict[str, Any], params: Arrays, tokens: jax.Array) -> jax.Array:
    """The logits of `tokens`, which are (batch, time)."""
    params = {name.removeprefix("transformer."): array for name, array in params.items()}
    batch, time = tokens.shape
    if time > (longest := len(params["wpe.weight"])):
        raise ValueError(f"tokens: got {time} in a row, but the model has {longest} positions.")

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        epsilon = config["layer_norm_epsilon"]
        unit = jax.nn.standardize(x.astype(jnp.float32), epsilon=epsilon).astype(x.dtype)
        return unit * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = jnp.take(params["wte.weight"], tokens, axis=0) + params["wpe.weight"][:time]
    for index in range(config["n_layer"]):
        block = f"h.{index}"
        mixed = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        heads = jnp.split(mixed.reshape(batch, time, 3 * config["n_head"], -1), 3, axis=2)
        x += linear(f"{block}.attn.c_proj", causal_attention(*heads))
        hidden = jax.nn.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)))
        x += linear(f"{block}.mlp.c_proj", hidden)
    return norm("ln_f", x) @ params.get("lm_head.weight", params["wte.weight"]).T
