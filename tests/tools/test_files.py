import json
import pathlib
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from helpers import MX_ELEMENTS, assert_same_bits, mlp, normal

import jaxsparse
from jaxsparse import load, save

FIXTURE = pathlib.Path(__file__).parents[1] / "data/weights_v1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def settled(params, *stages):
    return jaxsparse.apply_masks(params, optax.chain(*stages).init(params))


def fixture_weights():
    """One tensor for each encoding, with values that are exact on any machine."""
    ramp = (np.arange(320, dtype=np.float32).reshape(40, 8) % 7 - 3) / 2
    thin = np.where(np.arange(320).reshape(40, 8) % 9 == 0, ramp, 0)
    return {"plain": ramp[0] + 5, "sparse": thin / 3, "mx": {"dense": ramp, "sparse": thin}}


def test_the_first_release_still_opens():
    assert_same_bits(load(FIXTURE), fixture_weights())
    with safetensors.safe_open(FIXTURE, "numpy") as file:
        assert {"plain", "sparse:values", "mx.dense:codes", "mx.sparse:mask"} <= set(file.keys())


def test_any_tensor_returns_bit_for_bit(path):
    odd = np.array([0, -0.0, np.nan, np.inf, 1e-45, 0, 0, 0, 0, 0], np.float32)
    params = {
        "params": {
            "mlp/~/w": np.asarray(normal((5, 7))).T,
            "odd": odd,
            "empty": np.ones((0, 3), "f4"),
        },
        "scalar": np.float32(0),
        "wide": np.array([1 + 1e-12, 0, 0]),
        "complex": odd.astype(np.complex64),
        **{
            t: np.eye(9).astype(jnp.dtype(t)) for t in ["bfloat16", "float8_e4m3fn", "int8", "bool"]
        },
        "dense_bf16": normal((3,), dtype=jnp.bfloat16),
    }
    save(path, params)
    assert_same_bits(load(path), params)
    assert_same_bits(load(path, like=params), params)


@pytest.mark.parametrize("format", sorted(MX_ELEMENTS)[1:])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_compressed_weights_are_packed(path, format, dtype):
    scales = 2.0 ** np.linspace(-120, 120, 16)[None]
    params = {n: (normal((70, 16), i) * scales).astype(dtype) for i, n in enumerate(["a", "b"])}
    stages = jaxsparse.static(0.8, param_filter="a"), jaxsparse.compress(format, "*")
    params, state = settled(params, *stages)
    save(path, params, state)
    assert_same_bits(load(path), params)
    stored = safetensors.numpy.load_file(path)
    assert stored["b:codes"].nbytes == 70 * 16 * MX_ELEMENTS[format].k // 8
    assert stored["a:codes"].nbytes <= stored["b:codes"].nbytes // 5


@pytest.mark.parametrize(
    ("stages", "factor"), [([], 7), ([jaxsparse.compress("mx8-e4m3", "*")], 14)]
)
def test_size_at_90_percent(path, stages, factor):
    save(path, *settled({"kernel": normal((512, 512))}, jaxsparse.static(0.9), *stages))
    assert path.stat().st_size * factor < 512 * 512 * 4


def test_no_tensor_is_larger_than_dense(path):
    weight = normal((64, 64)).at[0].set(0)
    save(path, {"kernel": weight})
    assert_same_bits(safetensors.numpy.load_file(path), {"kernel": weight})


def test_weights_off_their_grid_are_not_rounded(path):
    with pytest.warns(UserWarning, match="'a.kernel'"):
        save(path, mlp(), jaxsparse.compress("mxfp4", "a.kernel").init(mlp()))
    assert_same_bits(load(path), mlp())


def test_a_failed_save_leaves_the_old_file(path):
    save(path, mlp())
    with pytest.raises(ValueError, match="'rng' is key"):
        save(path, {"rng": jax.random.key(0)})
    assert_same_bits(load(path), mlp())
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"v": jnp.ones(3)}, "do not both have 'v', 'w'"),
        ({"w": jnp.ones(4)}, r"\(3,\), but like has float32 \(4,\)"),
        ({"w": jnp.ones(3, jnp.bfloat16)}, "like has bfloat16"),
    ],
)
def test_like_must_fit(path, like, message):
    save(path, {"w": jnp.ones(3)})
    with pytest.raises(ValueError, match=message):
        load(path, like)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [(None, "not written by jaxsparse"), ({"format": "jaxsparse", "version": "2"}, "Upgrade")],
)
def test_foreign_and_newer_files(path, metadata, message):
    safetensors.numpy.save_file({"w": np.ones(3)}, path, metadata)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_claimed_shape_is_checked_before_it_is_allocated(path):
    mask, values = np.zeros(1, np.uint8), np.zeros(0, np.float32)
    entry = {"path": ["w"], "shape": [10**6] * 2, "dtype": "float32", "codec": None}
    entry["parts"] = [":mask", ":values"]
    entry["crc32"] = zlib.crc32(json.dumps(entry, sort_keys=True).encode() + mask.tobytes())
    metadata = {"format": "jaxsparse", "version": "1", "tensors": json.dumps({"w": entry})}
    safetensors.numpy.save_file({"w:mask": mask, "w:values": values}, path, metadata)
    with pytest.raises(ValueError, match="1 bytes cannot hold"):
        load(path)


def test_a_damaged_file_is_refused_or_reads_the_same(path):
    rng, sound, refused = np.random.default_rng(0), FIXTURE.read_bytes(), 0
    for trial in range(1500):
        data, place = bytearray(sound), rng.integers(len(sound))
        if trial % 5:
            data[place] ^= 1 << rng.integers(8)
        path.write_bytes(data if trial % 5 else data[:place])
        try:
            loaded = load(path)
        except ValueError as error:
            assert "model.safetensors" in str(error)
            refused += 1
        else:
            assert_same_bits(loaded, fixture_weights())
    assert refused > 1400
