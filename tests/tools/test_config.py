import json

import chex
import jax
import jax.numpy as jnp
import ml_collections
import optax
import pytest
from helpers import masks, mlp, run, stepper

import jaxsparse
from jaxsparse import from_config, group, sparsify, static

A = {"param_filter": "a.kernel", "sparsity": 0.75}
SPELLINGS = [
    lambda: sparsify(0.75, param_filter="a/kernel"),
    lambda: sparsify(0.75, param_filter=lambda name, w: name == "a.kernel" and bool(w.any())),
    lambda: sparsify({"Schedule": 0.75, "TYPE": "Static", "param_filter": ["params.a.k*"]}),
    lambda: sparsify({"type": "constant", "value": 0.75}, param_filter="a.kernel"),
    lambda: sparsify([{"param_filter": "b.*", "sparsity": None}, {"sparsity": "7.5e-1"}]),
    lambda: sparsify({"groups": [{"algorithm": "static", "params": A}]}),
    lambda: sparsify(static(0.75, param_filter="a.kernel")),
    lambda: group([("b.*", None), (["*.kernel"], static(0.75, param_filter="ignored"))]),
    lambda: group(group({"b.*": None}), static(0.75)),
    lambda: from_config(ml_collections.ConfigDict({"sparsity": A, "compressions": []})),
    lambda: from_config({"sparsity": [A], "selective_grads": {}, "compressions": None}),
]

OWN = """\
sparsity: {algorithm: ste, pattern: 2:4, decay: 1e-3, update: {freq: 1e0}}
selective_grads: {param_filter: a.kernel}
compressions:
  - {format: mxfp4, param_filter: b.kernel}
"""
ZOO = """\
trainer:
  init:
    model: {name: gpt}
    sparsity: {algorithm: ste, pattern: "2:4", decay: 0.001}
    callbacks:
      - ComputeNorm: {}
      - WeightCompression:
          compressions: [{format: mxfp4, param_filter: b.kernel}]
      - SelectiveGrad:
          selective_grads: {param_filter: a.kernel, init_method: outlier}
  fit: {train_dataloader: &data {batch_size: 4}, val_dataloader: *data}
"""
OLDER = {
    "sparsity": {"algorithm": "ste", "pattern": "2:4", "decay": 1e-3},
    "model": {
        "selective_grad": {"param_filter": "a.kernel"},
        "compression": {"format": "mxfp4", "param_filter": "b.kernel"},
    },
    "runconfig": {"max_steps": 5},
}


@pytest.mark.parametrize("make", SPELLINGS)
def test_spellings_agree(make):
    expected = masks(static(0.75, param_filter="a.kernel").init(mlp()))
    chex.assert_trees_all_equal(masks(run(make(), mlp(), 1)[-1][1]), expected)


@pytest.mark.parametrize(
    "tx",
    [sparsify(None), sparsify({}), sparsify([]), from_config({}), from_config({"sparsity": None})],
)
def test_dense_configs_run_in_the_same_loop(tx):
    params, state = run(optax.chain(tx, optax.sgd(1.0)), mlp(), 1, grads=lambda p, _: p)[-1]
    assert masks(state) == {} and not params["a"]["kernel"].any()


@pytest.fixture(scope="module")
def expected():
    stages = [
        jaxsparse.ste(pattern="2:4", decay=1e-3),
        jaxsparse.selective_grad("a.kernel"),
        jaxsparse.compress("mxfp4", "b.kernel"),
    ]
    return run(optax.chain(*stages, optax.sgd(0.5)), mlp(), 2)[-1][0]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("own.yaml", OWN.encode()),
        (
            "windows.YML",
            OWN.upper()
            .replace(".KERNEL", ".kernel")
            .replace("A.k", "a.k")
            .replace("B.k", "b.k")
            .replace("\n", "\r\n")
            .encode("utf-8-sig"),
        ),
        ("zoo.yaml", ZOO.encode("utf-16")),
        ("older.JSON", json.dumps(OLDER, indent="\t").encode("utf-8-sig")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files(tmp_path, expected, name, data):
    (tmp_path / name).write_bytes(data)
    tx = optax.chain(from_config(tmp_path / name), optax.sgd(0.5))
    chex.assert_trees_all_equal(run(tx, mlp(), 2)[-1][0], expected)


def bomb(template):
    """Each line stands for nine of the one before."""
    lines = [f"a{i + 1}: &a{i + 1} " + template.format(f"*a{i}," * 9) for i in range(12)]
    return "\n".join(["a0: &a0 {sparsity: 0.5}", *lines, "sparsity: *a12"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "none of the sections"),
        ("model: {name: gpt}", "none of the sections"),
        ("[1, 2]", "must be a mapping"),
        ("sparsity: [", "not valid YAML"),
        ("sparsity: 0.5\nsparsity: 0.9", "duplicate key"),
        ("sparsity: !!python/object/apply:math.sqrt [0.25]", "not valid YAML"),
        ("sparsity: 0.5\ncompresions: []", "compresions: .*Did you mean 'compressions'"),
        ("sparsity: 0.5\npatern: 2:4", "patern: stands beside"),
        ("sparsity: 0.5\ntype: ste", "type: stands beside"),
        ("sparsity: 0.5\nalgorithm: rigl", "algorithm: stands beside"),
        ("sparsity: {param_name_patterns: (a|b)+}", "sparsity.param_name_patterns: .*param_filter"),
        ("sparsity: {sparsity: 0.5, schedule: 0.9}", "schedule: gives sparsity a second time"),
        ("sparsity:\n  algorithm: rigl\n  sparsity:\n  update: {freq: 9}", "sparsity: is blank"),
        ("sparsity: [{sparsity: 0.5, param_filter: a*}, {sparsity: , type: ste}]", "is blank"),
        ("sparsity: {sparsity: , type: gmp, groups: [{param_filter: a*}]}", "is blank"),
        ("sparsity: {sparsity: , init_method: random}", "sparsity.sparsity: "),
        ("sparsity: &a [*a]", "inside its own anchor"),
        ("sparsity: &a {groups: [*a]}", "inside its own anchor"),
        ("? [[a]]\n: 1", "not valid YAML"),
        pytest.param(bomb("[{}]"), "more than 20,000 values", id="list bomb"),
        pytest.param(bomb("{{<<: [{}]}}"), "more than 20,000 values", id="merge bomb"),
        pytest.param(f"a: &a {'x' * 30_000}\nsparsity: [{'*a,' * 900}]", "20,000", id="text bomb"),
        pytest.param("sparsity: " + "[" * 9999, "nests more than 50", id="deep"),
        ("compressions: [{format: mx8}]", r"compressions\[0\].param_filter: is missing"),
        ("compressions: {param_filter: '*'}", "compressions.format: is missing"),
        ("sparsity: {sparsity: 0.5, param_filter: x}", "sparsity.param_filter: 'x' selects no"),
        (
            "trainer: {init: {sparsity: [{type: set, sparsity: 0.5, update: {freq: 0}}]}}",
            r"trainer.init.sparsity\[0\].update.freq: got 0",
        ),
        ("sparsity: 0.5\ntrainer: {init: {sparsity: 0.9}}", "is also given"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="large"),
    ],
)
def test_errors_name_the_file_and_the_key(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"(?s)bad.yaml: .*{message}"):
        from_config(tmp_path / "bad.yaml").init(mlp())


def test_large_json_files_are_refused(tmp_path):
    entries = ",".join(f'"k{i}":0' for i in range(80_000))
    for last, message in [("k79999", "duplicate key 'k79999'"), ("sparsity", "20,000 values")]:
        (tmp_path / "large.json").write_text(f'{{{entries},"{last}":0.5}}')
        with pytest.raises(ValueError, match=message):
            from_config(tmp_path / "large.json")


@pytest.mark.parametrize("read", [sparsify, lambda spec: from_config({"compressions": spec})])
def test_bombs_that_another_reader_loaded(read):
    wide, loop = [A], []
    loop.append(loop)
    for _ in range(12):
        wide = [wide] * 9
    for spec, message in [(wide, "200,000 values"), (loop, "holds itself")]:
        with pytest.raises(ValueError, match=message):
            read(spec)


def test_aliases_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = "sparsity: [&a {sparsity: 0.75, param_filter: a.kernel}, {<<: *a, param_filter: b.k*}]"
    (tmp_path / "a.yaml").write_text(text)
    found = masks(from_config("~/a.yaml").init(mlp()))
    assert {name: mask.mean() for name, mask in found.items()} == {
        "a.kernel": 0.25,
        "b.kernel": 0.25,
    }


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"schedule": {"freq": 2, "stop": 3}}, {"update": {"freq": 2, "stop": 3}}),
        ({"schedule": 2}, {"update": {"freq": 2}}),
        ({"schedule": [0, 3]}, {"update": {"steps": [0, 3]}}),
        (
            {"schedule": 2, "param_name_patterns": [".*[ac].kernel", r"^c\.\d$"]},
            {"update": {"freq": 2}, "param_filter": ["a.kernel", "c.0"]},
        ),
        (
            {"schedule": 2, "param_name_patterns": {"a.kern": None, "b.k": {"sparsity": 0.5}}},
            {"update": {"freq": 2}, "groups": [A, {"param_filter": "b.kernel", "sparsity": 0.5}]},
        ),
    ],
)
def test_model_zoo_2_0(old, new):
    params = mlp() | {"c": {"0": jnp.ones((4, 4)), "01": jnp.ones((4, 4))}}
    configs = [{"sparsity": {"type": "rigl", "sparsity": 0.75} | own} for own in (old, new)]
    programs = []
    for tx in map(from_config, configs):
        step = jax.jit(stepper(tx, "enforce"))
        programs.append(step.lower(params, jax.eval_shape(tx.init, params), params).as_text())
    assert programs[0] == programs[1]


def test_none_is_dense_only_where_nothing_else_is_asked_for():
    implied = masks(sparsify(None, pattern="2:4").init(mlp()))
    chex.assert_trees_all_equal(implied, masks(static(pattern="2:4").init(mlp())))
    with pytest.raises(ValueError, match="sparsity: is blank or None, but the rule has algorithm"):
        sparsify(None, algorithm="rigl", update={"freq": 10})
    rules = [{"param_filter": "b.*", "sparsity": None}, {"sparsity": 0.5}]
    shared = {"algorithm": "rigl", "update": {"freq": 10}, "pattern": "2:4"}
    for tx in sparsify(rules, **shared), sparsify(shared | {"groups": rules}):
        assert list(masks(tx.init(mlp()))) == ["a.kernel"]


def test_a_lone_section_is_its_own_transformation():
    configured = from_config({"sparsity": A})
    chex.assert_trees_all_equal(configured.init(mlp()), sparsify(A).init(mlp()))
    assert list(masks(jaxsparse.compact(configured, optax.adam(0.1)).init(mlp()))) == ["a.kernel"]


def test_default_filter():
    taken = [
        "Dense_0.kernel",
        "mlp/~/linear/w",
        "attn.value.kernel",
        "cls_head.kernel",
        "gate.weight",
    ]
    left = ["Embed_0.embedding", "wte.weight", "wpe.weight", "LayerNorm.weight", "h.ln_1.weight"]
    left += ["LM_Head.kernel", "pe_helper.w", "attn.query.bias", "bn.scale", "cls", "cls_token"]
    left += ["pos_emb", "linear.b", "bn.offset"]
    assert [n for n in taken + left if jaxsparse.default_filter(n, jnp.ones((2, 2)))] == taken
    assert not jaxsparse.default_filter("kernel", jnp.ones((2, 2), int))
