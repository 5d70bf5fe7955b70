"""Times cerebras-pytorch on its eager CPU backend, for `speed --cerebras`.

It runs in an environment of its own, takes the weights' shapes as JSON, and prints seconds.
"""

import json
import statistics
import sys
import time
from typing import Any

import cerebras.pytorch as cstorch
import torch


def measure(shapes: list[list[int]], config: dict[str, Any] | None) -> tuple[float, float]:
    """The seconds that applying the sparsity takes, and those of one `optimizer.step`."""
    model = torch.nn.Sequential(*(torch.nn.Linear(*shape, bias=False) for shape in shapes))
    optimizer = cstorch.optim.Adam(model.parameters(), lr=1e-3)
    start = time.perf_counter()
    if config:
        sparsity = cstorch.sparse.configure(config)
        sparsity.apply(model)
        sparsity.apply(optimizer)
        sparsity.initialize()
    setup, times = time.perf_counter() - start, []
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(8, shapes[0][0])).norm().backward()
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return setup, statistics.median(times[1:])


if __name__ == "__main__":
    cstorch.backend("CPU")
    shapes, rigl = json.loads(sys.argv[1]), {"algorithm": "rigl", "sparsity": 0.9}
    init, ordinary = measure(shapes, rigl | {"update": {"freq": 10**6}})
    figures = {
        "dense step": measure(shapes, None)[1],
        "static step": measure(shapes, {"sparsity": 0.9})[1],
        "rigl, ordinary step": ordinary,
        "rigl, update step": measure(shapes, rigl | {"update": {"freq": 1}})[1],
        "rigl, init": init,
    }
    print(json.dumps(figures))
