"""Pretrained language models, as plain functions of their Hugging Face weights."""

import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsparse._core.trees import Arrays
from jaxsparse.models import _gpt2, _llama, _source

__all__ = ["from_huggingface", "next_token_loss"]

_MODELS = {"gpt2": _gpt2, "llama": _llama}


def from_huggingface(
    source: str | os.PathLike[str], dtype: jax.typing.DTypeLike | None = None
) -> tuple[Callable[[Arrays, jax.Array], jax.Array], Arrays]:
    """Loads a model of the GPT-2 or the Llama architecture.

    Args:
      source: the model's name on huggingface.co, which needs `huggingface_hub`, or its folder.
      dtype: what to cast the weights to. The model computes in their dtype.

    Returns:
      `forward(params, tokens)`, which maps (batch, time) to logits, and the weights by name.

    Example:
      >>> forward, params = from_huggingface("distilbert/distilgpt2")  # doctest: +SKIP
      >>> forward(params, jnp.array([[464, 3290]])).shape  # doctest: +SKIP
      (1, 2, 50257)
    """
    import safetensors

    folder = _source.folder_of(source)
    config = _source.config_of(folder)
    model = _MODELS.get(config.get("model_type", ""))
    if model is None:
        raise ValueError(
            f"source: its model_type is {config.get('model_type')!r}. Only 'gpt2' and 'llama' "
            "come with jaxsparse; for others, write forward(params, batch) yourself."
        )
    for key, value in model.SUPPORTED.items():
        if config.get(key, value) != value:
            raise ValueError(f"source: its {key} is {config[key]!r}. Only {value!r} runs.")

    params = {}
    for path in _source.weight_files(folder):
        with safetensors.safe_open(path, "numpy") as file:
            for name in file.offset_keys():
                if not _source.BUFFER.fullmatch(name):
                    params[name] = jnp.asarray(file.get_tensor(name), dtype)
    if config.get("tie_word_embeddings", model is _gpt2):
        params.pop("lm_head.weight", None)
    return functools.partial(model.forward, config), params


def next_token_loss(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """The mean cross-entropy of each token given those before it. Its exp is the perplexity.

    Args:
      logits: (batch, time, vocabulary).
      tokens: (batch, time).

    Returns:
      A float32 scalar.

    Example:
      >>> round(float(jnp.exp(next_token_loss(jnp.zeros((1, 3, 10)), jnp.array([[4, 2, 7]])))))
      10
    """
    predictions = jax.nn.log_softmax(logits[:, :-1].astype(jnp.float32))
    return -jnp.take_along_axis(predictions, tokens[:, 1:, None], axis=-1).mean()
