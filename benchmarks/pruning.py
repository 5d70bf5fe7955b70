"""Perplexity of pretrained language models after `prune` and `quantize`.

    python -m benchmarks.pruning TEXT --model distilbert/distilgpt2 admm:0.5 sparsegpt:2:4 mxfp4

TEXT is a folder with WikiText-2's valid.txt and test.txt. A run is `dense`, `METHOD:LEVEL`,
`METHOD:LEVEL,DISTRIBUTION`, `METHOD:N:M`, or an MX format: `mxfp4` uses data, `mxfp4:scales` does
not, and `mxfp4:plain` rounds as `compress` does.
"""

import argparse
import pathlib
import resource
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import tokenizers

import jaxsparse
from jaxsparse import models

WINDOW = 256


def windows(path: pathlib.Path, model: str, count: int) -> np.ndarray:
    """`count` evenly spaced windows of a text, as batches of one."""
    text = path.read_text(encoding="utf-8-sig")
    tokens = tokenizers.Tokenizer.from_pretrained(model).encode(text, add_special_tokens=False).ids
    whole = np.reshape(tokens[: len(tokens) // WINDOW * WINDOW], (-1, 1, WINDOW))
    return whole[:: len(whole) // count][:count]


def compressed(run: str, forward: Callable[..., Any], params: Any, data: np.ndarray) -> Any:
    """The weights after one run."""
    if run == "dense":
        return params
    method, _, level = run.partition(":")
    layout = jaxsparse.layouts(forward, params, data[0])
    if method.startswith("mx"):
        if level == "plain":
            state = jaxsparse.compress(method, None, layout=layout).init(params)
            return jaxsparse.apply_masks(params, state)[0]
        if level == "scales":
            return jaxsparse.quantize(params, method, layout=layout)
        return jaxsparse.quantize(params, method, model=forward, data=data)
    level, _, distribution = level.partition(",")
    options = {"pattern": level} if ":" in level else {"sparsity": float(level)}
    options["distribution"] = distribution or "uniform"
    if method == "magnitude":
        return jaxsparse.prune(params, layout=layout, **options)
    return jaxsparse.prune(params, model=forward, data=data, method=method, **options)


def parser(usage: str | None) -> argparse.ArgumentParser:
    """The arguments that the peer's benchmark takes too."""
    result = argparse.ArgumentParser(usage=usage)
    result.add_argument("text", type=pathlib.Path)
    result.add_argument("runs", nargs="*")
    result.add_argument("--model", default="distilbert/distilgpt2")
    result.add_argument("--windows", type=int, default=32, help="to calibrate on")
    return result


def calibration_and_test(arguments: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """The two sets of batches."""
    data = windows(arguments.text / "valid.txt", arguments.model, arguments.windows)
    return data, windows(arguments.text / "test.txt", arguments.model, 16)


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, str]:
    """The result, and what it took. The peak is that of the whole process so far."""
    start, cpu_start = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(function(*args))
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return result, f"{seconds:4.0f} s  {cpu_seconds:4.0f} CPU-s  peak {peak:.1f} GB"


def main() -> None:
    """Prints one line a run."""
    arguments = parser(__doc__).parse_intermixed_args()
    forward, params = models.from_huggingface(arguments.model, "float32")
    data, test = calibration_and_test(arguments)
    loss = jax.jit(lambda params, tokens: models.next_token_loss(forward(params, tokens), tokens))
    for run in arguments.runs:
        result, cost = timed(compressed, run, forward, params, data)
        perplexity = np.exp(np.mean([loss(result, tokens) for tokens in test]))
        del result
        print(f"{run:16} perplexity {perplexity:7.2f}  {cost}", flush=True)


if __name__ == "__main__":
    main()
