"""Which parameters are weight matrices, going by their names and shapes.

A parameter is judged by its own name and that of its layer. The modules around it say nothing:
a `PreNorm` holds attention, and an `embedder` holds convolutions.
"""

import collections
import functools
import math
import re
from typing import Any

import jax.numpy as jnp

from jaxsparse._core.trees import Arrays, normalise

# These match whole words, as `_parts` spells them: `LayerNorm_0` is "layer norm".
_PRODUCT = r"kernel|proj|projection|linear|dense|conv|convolution|fc|einsum|mapping"
_TABLE = r"\w*embed(s|der|dings?)?|(pos|tok)?embs?|wte|wpe|codebook|lut|(tok|tokens?|vocab)$"
_NORM = r"\w*norms?|\w*normali[sz]ation|ln|lnf|bn|gn"
_BIAS = r"bias|biases"
_POSITIONS = r"pos|positions?|positional|posenc|pe|rope|rotary|sinusoid\w*"
# These may also name a dense layer, as in a VAE's `mean.weight`, so they count in a leaf alone.
_OTHER_LEAF = (
    r"(scales?|offset|shift|gain|gamma|beta|lambda|mean|var|variance|mask|table|encodings?)$"
    r"|cls|latents|registers|log|freqs?|cos|sin|cached?|^weight g$|^w e$"
)
_PLAIN_LEAF = r"^(w|weights?|kernel|g|)$"

_HEAD = r"m?lm ?head$|logits?|logitdense|unembed\w*|embed out$|vocab proj\w*|^w u$"
_ROUTER = r"router"
_WRAPPER = r"^(m?lm ?head|router|(\w+ )?pe helper)$"  # these may hold a layer of any name
_LORA = r"lora[ .]((kernel|embeddings?) )?(a|b|up|down|left|right)|lora[\w ]*\.[ab]|lora$"
_GATE = r"^(w )?(gate|gating|wg)( network| w| weight| kernel)?$|experts? gate$"


def default_filter(name: str, array: Any) -> bool:
    """Whether a parameter is a weight matrix, going by its name and shape.

    It takes the floating-point weights of dense layers and convolutions. It leaves out
    embeddings, position tables, norms, biases and other parameters that no product uses, and
    also vocabulary heads, MoE routers and LoRA factors. As a `param_filter`, which it is by
    default, it also goes by the parameters around each one.

    Args:
      name: the parameter's dotted name.
      array: the parameter.

    Returns:
      True for a weight matrix.

    Example:
      >>> default_filter("PreNorm_0.Dense_0.kernel", jnp.ones((4, 4)))
      True
      >>> default_filter("attn.query.bias", jnp.ones((4, 4)))
      False
    """
    return bool(weight_matrices({normalise(name): array}))


def weight_matrices(weights: Arrays) -> list[str]:
    """The sorted names that the default filter takes."""
    return sorted(set(_products(weights)) - left_out_on_purpose(weights))


def left_out_on_purpose(weights: Arrays) -> set[str]:
    """Vocabulary heads, routers and LoRA factors: weights of products that are best left dense."""
    products = _products(weights)
    by_name = set(filter(_named_as_left_out, weights))
    return by_name | _vocabulary_head(products, weights) | _gates(products) | _factors(weights)


def _has(pattern: str, words: str) -> bool:
    return re.search(rf"\b(?:{pattern})\b", words) is not None


@functools.lru_cache(maxsize=1 << 14)
def _parts(name: str) -> tuple[str, ...]:
    """The last four parts of a name, each as lower-case words. Indices are dropped."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    spaced = spaced.lower().replace("lo ra", "lora")
    parts = [" ".join(re.findall("[a-z]+", part)) for part in spaced.split(".")]
    return ("", "", "", "", *filter(None, parts))[-4:]


def _products(weights: Arrays) -> Arrays:
    """The parameters that look like the weight of a dense layer or a convolution."""
    return {name: weight for name, weight in weights.items() if _is_product(name, weights)}


def _is_product(name: str, weights: Arrays) -> bool:
    weight = weights[name]
    if weight.ndim < 2 or not jnp.issubdtype(weight.dtype, jnp.floating):
        return False
    *_, layer, leaf = _parts(name)
    scope, dot, last = name.rpartition(".")
    if _ends_as_product(leaf):
        return True
    if _has(f"{_TABLE}|{_NORM}|{_BIAS}|{_POSITIONS}|{_OTHER_LEAF}", leaf):
        return False
    if last[:1] == "b":
        beside_weight = any(scope + dot + w + last[1:] in weights for w in "wW")
        if beside_weight or (scope and re.fullmatch(r"b\d*|b_.*", last)):
            return False
    if not re.search(_PLAIN_LEAF, leaf):
        broadcast = weight.shape[0] == 1 and leaf[0] != "w"  # (1, tokens, width), and the like
        return not broadcast and (_ends_as_product(layer) or not _has(_TABLE, layer))

    # A table has no bias, and a norm has one of its own shape.
    bias = weights.get(f"{scope}{dot}bias", weights.get(f"{scope}{dot}b"))
    if bias is not None and 0 < math.prod(bias.shape) < math.prod(weight.shape):
        return True
    if bias is not None and bias.shape == weight.shape and min(weight.shape) > 1:
        return _ends_as_product(layer)
    if _ends_as_product(layer) or (weight.ndim > 3 and _has(_TABLE, layer)):  # image patches
        return True
    shared_table = (layer, leaf) == ("shared", "weight")  # in T5 and BART
    return not shared_table and not _has(f"{_TABLE}|{_NORM}|{_BIAS}|{_POSITIONS}|scale$", layer)


def _ends_as_product(words: str) -> bool:
    """The last word that tells decides: `embed_proj` is a product, and `proj_norm` is not."""
    found = re.search(rf".*\b(?:{_PRODUCT})\b(.*)", words)
    return found is not None and not _has(f"{_TABLE}|{_NORM}|{_BIAS}|{_OTHER_LEAF}", found[1])


def _named_as_left_out(name: str) -> bool:
    _, parent, layer, leaf = _parts(name)
    own = layer if re.search(_PLAIN_LEAF, leaf) else leaf
    return (
        _has(f"{_HEAD}|{_ROUTER}", own)
        or _has(_WRAPPER, layer)
        or _has(_WRAPPER, parent)
        or (parent, layer) == ("predictions", "decoder")  # BERT's head
        or _has(_LORA, f"{parent}.{layer}.{leaf}")
    )


def _vocabulary_head(products: Arrays, weights: Arrays) -> set[str]:
    """The matrix of the largest table's shape, if no other layer could take its outputs."""
    tables = [
        weight.shape
        for name, weight in weights.items()
        if weight.ndim == 2 and name not in products and _is_token_table(name)
    ]
    if not tables or len(products) < 2:
        return set()
    vocabulary, width = max(tables)
    users = [name for name, weight in products.items() if vocabulary in weight.shape]
    shapes = [(vocabulary, width), (width, vocabulary)]
    is_head = len(users) == 1 and vocabulary != width and products[users[0]].shape in shapes
    return set(users) if is_head else set()


def _is_token_table(name: str) -> bool:
    *_, layer, leaf = _parts(name)
    named = _has(_TABLE, leaf) or _has(f"{_TABLE}|^shared$", layer)
    return named and not _has(f"{_POSITIONS}|wpe", f"{layer} {leaf}")


def _gates(products: Arrays) -> set[str]:
    """Routers that are called `gate`. Unlike the gate of a gated MLP, they stand beside experts."""
    gates: dict[str, list[str]] = {}
    inside = collections.defaultdict(list)
    for name, weight in products.items():
        path = name.split(".")
        for depth in range(len(path)):
            inside[tuple(path[:depth])].append((path[depth], weight.shape))
            if depth >= len(path) - 3 and _has(_GATE, _parts(path[depth])[-1]):
                gates.setdefault(name, path[: depth + 1])

    routers = set()
    for name, (*scope, gate) in gates.items():
        shape = products[name].shape
        others = [(child, other) for child, other in inside[tuple(scope)] if child != gate]
        beside_experts = any(_has("experts?", _parts(child)[-1]) for child, _ in others)
        beside_stack = any(len(s) > len(shape) and {*shape} <= {*s} for _, s in others)
        has_twin = any(sorted(other) == sorted(shape) for _, other in others)
        in_moe = _has("moe$|moe (block|layer)$", _parts(".".join(scope))[-1].replace("mo e", "moe"))
        if beside_experts or (not has_twin and (beside_stack or (in_moe and len(shape) == 2))):
            routers.add(name)
    return routers


def _factors(weights: Arrays) -> set[str]:
    """Pairs `a` and `b` whose product has the shape of the weight beside them."""
    factors = set()
    for name, first in weights.items():
        if first.ndim != 2 or name.rpartition(".")[2] not in ("a", "A"):
            continue
        scope, partner = name[:-1], name[:-1] + {"a": "b", "A": "B"}[name[-1]]
        if partner not in weights or weights[partner].ndim != 2:
            continue
        rank = min(first.shape)
        for base in (weights.get(scope + leaf) for leaf in ("kernel", "weight", "w", "W")):
            sizes = sorted([*first.shape, *weights[partner].shape])
            if base is not None and sizes == [rank, rank, *sorted(base.shape)]:
                factors |= {name, partner}
    return factors
