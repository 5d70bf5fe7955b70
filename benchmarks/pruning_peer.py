"""llm-compressor's SparseGPT and Wanda routines, on the protocol of `benchmarks.pruning`.

    python -m benchmarks.pruning_peer TEXT --peer PACKAGE sparsegpt:0.5 wanda:2:4

PACKAGE is the folder `llmcompressor` of release 0.9.0.
It needs `torch`, `transformers` and `loguru`.
"""

import contextlib
import pathlib
import runpy
from typing import Any

import torch
import transformers

from benchmarks import pruning

# method: (its file, its word for the statistics, its default settings)
ROUTINES = {
    "sparsegpt": ("sparsegpt/sgpt_sparsify.py", "hessian", (128, 0.01, False)),
    "wanda": ("wanda/wanda_sparsify.py", "row_scalars", ()),
}


def prune(model: Any, run: str, data: torch.Tensor, package: pathlib.Path) -> None:
    """Prunes one block at a time, in place."""
    method, _, level = run.partition(":")
    file, kind, settings = ROUTINES[method]
    peer = runpy.run_path(str(package / "modifiers/pruning" / file))
    kept, group = map(int, level.split(":")) if ":" in level else (0, 0)
    sparsity = 1 - kept / group if group else float(level)
    blocks = next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
    calls, statistics, counts = [], {}, {}

    def stop(_: Any, args: tuple, kwargs: dict) -> None:
        calls.append((args, kwargs))
        raise StopIteration

    def measure(layer: Any, args: tuple) -> None:
        more = peer[f"accumulate_{kind}"](args[0], layer, statistics[layer], counts[layer])
        statistics[layer], counts[layer] = more

    with blocks[0].register_forward_pre_hook(stop, with_kwargs=True):
        for tokens in data:
            with contextlib.suppress(StopIteration):
                model(tokens, use_cache=False)
    for block in blocks:
        layers = [
            x for x in block.modules() if isinstance(x, torch.nn.Linear | transformers.Conv1D)
        ]
        with contextlib.ExitStack() as hooks:
            for layer in layers:
                is_linear = isinstance(layer, torch.nn.Linear)
                inputs = torch.nn.Linear(layer.weight.shape[int(is_linear)], 1)
                statistics[layer], counts[layer] = peer[f"make_empty_{kind}"](inputs), 0
                hooks.enter_context(layer.register_forward_pre_hook(measure))
            for args, kwargs in calls:
                block(*args, **kwargs)
        for layer in layers:
            result = peer["sparsify_weight"](
                layer, statistics, sparsity, group - kept, group, *settings
            )
            layer.weight.copy_(result[1] if method == "sparsegpt" else result)
        calls[:] = [((block(*args, **kwargs), *args[1:]), kwargs) for args, kwargs in calls]


@torch.no_grad()
def main() -> None:
    """Prints one line a run."""
    parser = pruning.parser(__doc__)
    parser.add_argument("--peer", type=pathlib.Path, required=True)
    arguments = parser.parse_intermixed_args()
    data, test = map(torch.tensor, pruning.calibration_and_test(arguments))
    for run in arguments.runs:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
        _, cost = pruning.timed(prune, model, run, data, arguments.peer)
        losses = torch.stack([model(tokens, labels=tokens).loss for tokens in test])
        print(f"{run:16} perplexity {losses.mean().exp():7.2f}  {cost}", flush=True)


if __name__ == "__main__":
    main()
