import functools
import json
import pathlib
import signal
import subprocess
import sys
import zlib

import flax.linen as nn
import gfloat
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from helpers import MX_ELEMENTS, assert_same_bits, mlp, mx_reference, normal

import jaxsparse
from jaxsparse import load, save
from jaxsparse._numerics.mx import FORMATS, Codec, quantise, round_to_scale
from jaxsparse._tools.mx_blocks import coded
from jaxsparse._tools.tensor_encoding import decode, encode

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
    stages = jaxsparse.static(0.8, param_filter="a"), jaxsparse.compress(format, "*", layout="io")
    params, state = settled(params, *stages)
    save(path, params, state)
    assert_same_bits(load(path), params)
    stored = safetensors.numpy.load_file(path)
    assert stored["b:codes"].nbytes == 70 * 16 * MX_ELEMENTS[format].k // 8
    assert stored["a:codes"].nbytes <= stored["b:codes"].nbytes // 5

    size = path.stat().st_size
    save(path, load(path))  # the grid is now found from the values
    assert_same_bits(load(path), params)
    assert path.stat().st_size < size + 100


@pytest.mark.parametrize(
    ("shape", "view", "axis", "block"),
    [
        ((40, 70), (40, 70), 1, 32),
        ((70, 1100), (70, 1100), 0, 64),
        ((3, 20, 6), (60, 6), 0, 32),
        ((3, 3, 40, 5), (3, 3, 40, 5), 2, 16),
        ((2, 66000), (2, 66000), 1, 128),
    ],
)
def test_the_grid_is_found_from_the_values(path, shape, view, axis, block):
    wide = normal(view) * 2.0 ** np.round(2 * normal(view, 1))
    weight = mx_reference(wide, "mxfp4", axis, block).reshape(shape)
    save(path, {"w": weight})
    assert_same_bits(load(path), {"w": weight})
    stored = safetensors.numpy.load_file(path)
    assert stored["w:codes"].nbytes <= weight.size / 2
    assert stored["w:scales"].size == weight.size // view[axis] * -(-view[axis] // block)

    weight.flat[-1] = 1.1  # one entry off the grid, at the very end
    save(path, {"w": weight})
    assert_same_bits(load(path), {"w": weight})


def test_a_scale_that_was_rounded_up_is_packed(path):
    row = np.tile(np.float32([240, 1.125, 2**-9, -3]), 8)  # the standard's scale clips 240
    weight = np.stack([np.roll(row, shift) for shift in range(4)])
    save(path, {"w": weight})
    assert_same_bits(load(path), {"w": weight})
    assert safetensors.numpy.load_file(path)["w:codes"].nbytes == weight.size


def test_blocks_along_axes_that_are_not_neighbours():
    codec = Codec("mxfp4", 32, (48, 5), 0, order=(2, 0, 1))
    weight = normal((4, 5, 12))
    expected = mx_reference(weight.transpose(2, 0, 1).reshape(48, 5)).reshape(12, 4, 5)
    rounded = np.asarray(quantise(weight, codec))
    assert_same_bits(rounded, expected.transpose(1, 2, 0))
    parts = encode(rounded, coded(rounded, codec))
    assert ":codes" in parts
    assert_same_bits(decode(parts, rounded.shape, rounded.dtype, codec), rounded)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "mxint8"])
@pytest.mark.parametrize("exponent", [-9, -3, 0, 4])
def test_rounding_to_any_scale(format, exponent):
    element, values = MX_ELEMENTS[format], np.asarray(normal((500,)), np.float64)
    rounded = gfloat.round_ndarray(element, values / 2.0**exponent, sat=True)
    expected = np.clip(rounded, -element.max, element.max) * 2.0**exponent
    found = round_to_scale(jnp.asarray(values), jnp.int32(exponent + 127), FORMATS[format])
    np.testing.assert_array_equal(found, expected)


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


INTERRUPTED_SAVE = """
import os, resource, signal, sys
import numpy as np, jaxsparse, safetensors.numpy

path, trouble = sys.argv[1:]
if trouble == "killed":  # Python ignores this signal, and so gets an error in its place
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
if trouble == "error, as on macOS":
    del os.O_TMPFILE
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
jaxsparse.save(path, {"w": np.arange(100_000.0)})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limit on file sizes")
@pytest.mark.parametrize("trouble", ["error", "error, as on macOS", "killed"])
def test_a_failed_save_leaves_the_old_file(path, trouble):
    save(path, mlp())
    command = [sys.executable, "-B", "-c", INTERRUPTED_SAVE, path, trouble]
    result = subprocess.run(command, capture_output=True, text=True, cwd=FIXTURE.parents[2])
    if trouble == "killed":
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "File too large" in result.stderr
    assert_same_bits(load(path), mlp())
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"rng": jax.random.key(0)}, "'rng' is key"),
        (nn.Dense(3), "this is a Dense"),
        ({"model": nn.Dense(3), "step": 7}, "model is a Dense"),
        ({"step": 7, "model": functools.partial(jnp.dot, np.ones(3))}, "model is a partial"),
        (jax.nn.relu, "no arrays"),
        ({"params": {}}, "no arrays"),
        (None, "no arrays"),
        ({"__metadata__": np.ones(3)}, "needs the name '__metadata__'"),
        ({"w": np.eye(9), "w:mask": np.ones(3)}, "needs the name 'w:mask'"),
    ],
)
def test_what_would_not_load_is_not_saved(path, params, message):
    save(path, mlp())
    with pytest.raises(ValueError, match=message):
        save(path, params)
    assert_same_bits(load(path), mlp())


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_replaced_file_keeps_its_permissions_and_links(path, mode):
    path.touch()
    path.chmod(mode)
    (link := path.with_name("latest")).symlink_to(path)
    save(link, mlp())
    assert link.is_symlink() and path.stat().st_mode & 0o777 == mode
    assert_same_bits(load(path), mlp())


def test_paths_as_users_write_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save("~/runs/a.safetensors", mlp())
    assert_same_bits(load("~/runs/a.safetensors"), load(tmp_path / "home/runs/a.safetensors"))
    for url in ["gs://bucket/a", pathlib.Path("s3://bucket/a"), "https://example.invalid/a"]:
        with pytest.raises(ValueError, match="is a URL"):
            save(url, mlp())
    with pytest.raises(ValueError, match="is a folder"):
        save("new/", mlp())
    assert [entry.name for entry in tmp_path.iterdir()] == ["home"]


def test_a_hugging_face_folder_is_not_spoiled(path):
    path.with_name("config.json").write_text('{"learning_rate": 0.1}')
    save(path, mlp())
    path.with_name("config.json").write_text('{"model_type": "gpt2"}')
    for name in [path.name, "model-00001-of-00002.safetensors"]:
        with pytest.raises(ValueError, match="to_huggingface"):
            save(path.with_name(name), mlp())
    save(path.with_name("sparse.safetensors"), mlp())


def test_big_endian_arrays_load(path):
    params = {"dense": np.arange(6.0).astype(">f4"), "thin": np.eye(20).astype(">i2")}
    save(path, params)
    for loaded in load(path), load(path, like=params):
        assert_same_bits(
            loaded, {"dense": np.arange(6, dtype="f4"), "thin": np.eye(20, dtype="i2")}
        )


@pytest.mark.parametrize("other_path", [["a"], ["a", "b"], []])
def test_two_tensors_cannot_share_a_path(path, other_path):
    weight, index = np.ones(2, np.float32), {}
    for name, keys in {"a": ["a"], "b": other_path}.items():
        entry = {"path": keys, "shape": [2], "dtype": "float32", "codec": None, "parts": [""]}
        crc = zlib.crc32(json.dumps(entry, sort_keys=True).encode() + weight.tobytes())
        index[name] = entry | {"crc32": crc}
    metadata = {"format": "jaxsparse", "version": "1", "tensors": json.dumps(index)}
    safetensors.numpy.save_file({"a": weight, "b": weight}, path, metadata)
    with pytest.raises(ValueError, match="have the same path"):
        load(path)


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
