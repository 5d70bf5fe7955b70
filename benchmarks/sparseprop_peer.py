"""Prints SparseProp's seconds for one layer, forward and backward: `SIZE TOKENS LEVEL`.

`benchmarks.products` runs this file with a Python that has SparseProp installed.
"""

import statistics
import sys
import time

import torch
from sparseprop.modules import SparseLinear

size, tokens, level = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
torch.manual_seed(0)
layer = SparseLinear(torch.randn(size, size) * (torch.rand(size, size) > level))
x, dy = torch.randn(tokens, size, requires_grad=True), torch.randn(tokens, size)
times = []
for _ in range(12):
    x.grad = layer.W_val.grad = None
    start = time.perf_counter()
    layer(x).backward(dy)
    times.append(time.perf_counter() - start)
print(statistics.median(times[2:]))
