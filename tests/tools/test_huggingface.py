"""`to_huggingface` and `jaxsparse.models`. The slow tests ask `transformers` itself."""

import json
import resource
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxsparse
from jaxsparse import models

TOKENS = np.random.default_rng(0).integers(96, size=(2, 24))
WEIGHTS = {
    "model.embed_tokens.weight": np.random.default_rng(1).standard_normal((8, 32), np.float32),
    "model.proj.weight": np.random.default_rng(2).standard_normal((4, 32), np.float32),
}


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    config = {"model_type": "bert", "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    (folder / "tokenizer.json").write_text("{}")
    safetensors.numpy.save_file(WEIGHTS, folder / "model.safetensors")
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_views_a_tied_head_and_a_second_export(source, tmp_path):
    jaxsparse.to_huggingface(tmp_path / "out", jax.tree.map(np.zeros_like, WEIGHTS), source)
    params = jax.tree.map(np.asfortranarray, WEIGHTS)
    params["lm_head"] = {"weight": WEIGHTS["model.embed_tokens.weight"]}
    jaxsparse.to_huggingface(tmp_path / "out", params, str(source))
    files = contents(tmp_path / "out")
    np.testing.assert_equal(safetensors.numpy.load(files.pop("model.safetensors")), WEIGHTS)
    assert json.loads(files.pop("config.json"))["dtype"] == "float32"
    assert files == {"tokenizer.json": b"{}"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


def test_a_failed_write_leaves_the_earlier_export(source, tmp_path):
    jaxsparse.to_huggingface(tmp_path / "out", WEIGHTS, source)
    before, limits = contents(tmp_path / "out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))  # enough for all but the weights
    try:
        with pytest.raises(OSError, match="too large"):
            jaxsparse.to_huggingface(tmp_path / "out", jax.tree.map(np.float16, WEIGHTS), source)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(tmp_path / "out") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


def test_other_files_are_never_replaced(source, tmp_path):
    jaxsparse.to_huggingface(tmp_path / "out", WEIGHTS, source)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    for folder in tmp_path / "out", source:
        with pytest.raises(ValueError, match=r"folder: .* holds more than an earlier export"):
            jaxsparse.to_huggingface(folder, WEIGHTS, source)


@pytest.mark.parametrize(
    ("changes", "format", "message"),
    [
        ({"model.proj.weight": None}, None, "params: lacks 'model.proj.weight'"),
        ({"kernel": np.ones(2)}, None, "params: has the unknown 'kernel'"),
        ({"model.proj.weight": np.ones((32, 4))}, None, r"is \(32, 4\), not \(4, 32\)"),
        ({"lm_head.weight": np.ones((8, 32))}, None, "differs from the embedding"),
        ({}, "mxfp4", "format: no matrix is on the mxfp4 grid"),
        ({}, "mx9", "format: unknown value 'mx9'"),
    ],
)
def test_what_would_load_wrongly_is_refused(source, tmp_path, changes, format, message):
    with pytest.raises(ValueError, match=message):
        jaxsparse.to_huggingface(tmp_path / "out", WEIGHTS | changes, source, format)
    assert not (tmp_path / "out").exists()


def test_bad_sources(source, tmp_path):
    with pytest.raises(ValueError, match="source: its model_type is 'bert'"):
        models.from_huggingface(source)
    with pytest.raises(ValueError, match=r"source: .* has no config\.json"):
        models.from_huggingface(tmp_path / "absent")


def tiny(kind, folder, dtype="float32"):
    """Saves a random model from `transformers`, and returns it."""
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
        sizes["tie_word_embeddings"] = kind == "llama"
    if kind == "llama3":
        rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        sizes["rope_parameters"] = rope | {"original_max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model(kind.replace("llama3", "llama"), **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) / 8
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="200KB")
    return model


def logits_in_transformers(folder, **options):
    import torch
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, output_loading_info=True, **options)
    assert not any(report.values())
    with torch.no_grad():
        logits = model(torch.tensor(TOKENS)).logits.float().numpy()
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings
    return logits


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama", "llama3"])
def test_transformers_agrees_before_and_after_pruning(kind, tmp_path):
    tiny(kind, tmp_path / "source")
    forward, params = models.from_huggingface(tmp_path / "source")
    dense = jax.jit(forward)(params, TOKENS)
    np.testing.assert_allclose(logits_in_transformers(tmp_path / "source"), dense, atol=1e-4)

    pruned = jaxsparse.prune(params, pattern="2:4", model=forward, data=[TOKENS], method="wanda")
    jaxsparse.to_huggingface(tmp_path / "out", pruned, tmp_path / "source")
    sparse = jax.jit(forward)(pruned, TOKENS)
    assert jnp.abs(sparse - dense).max() > 0.5
    np.testing.assert_allclose(logits_in_transformers(tmp_path / "out"), sparse, atol=1e-4)
    if kind == "gpt2":
        with pytest.raises(ValueError, match="format: compressed-tensors cannot read the Conv1D"):
            jaxsparse.to_huggingface(tmp_path / "out", pruned, tmp_path / "source", "mxfp4")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_packed_weights_give_the_logits_of_unpacked_ones(format, dtype, tmp_path):
    pytest.importorskip("compressed_tensors")
    source, plain, packed = (tmp_path / name for name in ("source", "plain", "packed"))
    tiny("llama", source, dtype)
    forward, params = models.from_huggingface(source)
    layout = jaxsparse.layouts(forward, params, TOKENS)
    small = jaxsparse.quantize(params, format, ["*.mlp.*", "*.[qvo]_proj.*"], layout=layout)
    jaxsparse.to_huggingface(plain, small, source)
    jaxsparse.to_huggingface(packed, small, source, format)
    expected = logits_in_transformers(plain, dtype="bfloat16")
    np.testing.assert_array_equal(logits_in_transformers(packed), expected)
    size, full_size = ((x / "model.safetensors").stat().st_size for x in (packed, plain))
    assert size < {"mxfp4": 0.45, "mxfp8": 0.65}[format] * full_size
