"""Llama, on weights with Hugging Face's names. Its matrices are (outputs, inputs)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.trees import Arrays
from jaxsparse.models._attention import causal_attention

SUPPORTED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


@jax.numpy_rank_promotion("allow")
def forward(config: dict[str, Any], params: Arrays, tokens: jax.Array) -> jax.Array:
    """The logits of `tokens`, which are (batch, time)."""
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    angles = np.arange(tokens.shape[1])[:, None, None] * _frequencies(config, size)

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"].T

    def heads(name: str, x: jax.Array) -> jax.Array:
        return linear(name, x).reshape(*tokens.shape, -1, size)

    def norm(name: str, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        power = jnp.mean(wide**2, axis=-1, keepdims=True) + config["rms_norm_eps"]
        return (wide * jax.lax.rsqrt(power)).astype(x.dtype) * params[f"{name}.weight"]

    def rotate(x: jax.Array) -> jax.Array:
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    embedding = params["model.embed_tokens.weight"]
    x = jnp.take(embedding, tokens, axis=0)
    for index in range(config["num_hidden_layers"]):
        block = f"model.layers.{index}"
        unit = norm(f"{block}.input_layernorm", x)
        query, key, value = (heads(f"{block}.self_attn.{part}_proj", unit) for part in "qkv")
        attended = causal_attention(rotate(query), rotate(key), value)
        x += linear(f"{block}.self_attn.o_proj", attended)
        unit = norm(f"{block}.post_attention_layernorm", x)
        gate, up = (linear(f"{block}.mlp.{part}_proj", unit) for part in ("gate", "up"))
        x += linear(f"{block}.mlp.down_proj", jax.nn.silu(gate) * up)
    return norm("model.norm", x) @ params.get("lm_head.weight", embedding).T


def _frequencies(config: dict[str, Any], size: int) -> np.ndarray:
    """The angle by which each pair of features turns from one position to the next."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = rope.get("rope_theta", config.get("rope_theta", 10_000))
    frequencies = float(base) ** -(np.arange(0, size, 2) / size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind != "llama3":
        raise ValueError(f"source: its rope_type is {kind!r}. Only 'default' and 'llama3' run.")
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    limits = [rope["low_freq_factor"], rope["high_freq_factor"]]
    return frequencies * np.interp(turns, limits, [1 / rope["factor"], 1])
