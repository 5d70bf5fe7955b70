"""The default filter takes the weight matrices of real models, and nothing else."""

import fnmatch
import json
import pathlib

import jax
import jax.numpy as jnp
import pytest

from jaxsparse._core.default_filter import default_filter, left_out_on_purpose, weight_matrices

TREES = json.loads((pathlib.Path(__file__).parents[1] / "data/parameter_trees.json").read_text())

# Every other array of two or more dimensions in these models belongs to a Linear or a Conv.
LEFT_OUT = {
    "google-t5/t5-small": ["shared.weight", "*.relative_attention_bias.weight"],
    "google-bert/bert-base-uncased": ["bert.embeddings.*"],
    "facebook/bart-large-mnli": ["model.shared.weight", "*.embed_positions.weight"],
    "google/vit-base-patch16-224": ["*.cls_token", "*.position_embeddings"],
    "facebook/detr-resnet-50": ["model.query_position_embeddings.weight"],
    "openai/whisper-tiny": ["*.embed_positions.weight", "*.embed_tokens.weight"],
    "facebook/wav2vec2-base-960h": ["lm_head.weight", "*.weight_g"],
    "microsoft/resnet-50": [],
    "MambaForCausalLM": ["backbone.embeddings.weight", "*.A_log", "lm_head.weight"],
    "Qwen2MoeForCausalLM": ["*.embed_tokens.weight", "*gate.weight", "lm_head.weight"],
    "SwitchTransformersForConditionalGeneration": [
        *["shared.weight", "*.embed_tokens.weight", "*.relative_attention_bias.weight"],
        *["*.router.*", "lm_head.weight"],
    ],
    "RwkvForCausalLM": ["rwkv.embeddings.weight", "*.time_mix_*", "head.weight"],
    "ConvNextForImageClassification": [],
}


def arrays(shapes):
    return {name: jax.ShapeDtypeStruct(tuple(shape), jnp.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("model", TREES)
def test_hugging_face_models(model):
    weights = arrays(TREES[model])
    wanted = {name for name, weight in weights.items() if weight.ndim > 1}
    for glob in LEFT_OUT[model]:
        assert fnmatch.filter(wanted, glob)
        wanted -= set(fnmatch.filter(wanted, glob))
    assert weight_matrices(weights) == sorted(wanted)


TAKEN = """
PreNorm_0.Attention_0.Dense_0.kernel PreNorm_0.w_qkv layers.0.norm_block.mlp.fc1.weight
AdaLayerNorm_0.linear.weight normalizing_flow.coupling.w embedder.encoder.layer.0.q.weight
time_embedding.Dense_0.kernel embed_proj.weight patch_embed.kernel ensemble.member.w
embedder.mm_input_projection.w layer_0.attn.q_einsum.w layer_0.mlp.gating_einsum layer_0.mlp.linear
sequential/dense_1/kernel:0 lstm/lstm_cell/recurrent_kernel cell.weight_ih mean.weight scale_net.w
token_mixing.Dense_0.kernel shared.kernel shared_expert.up_proj.weight experts.3.gate.weight
moe.gate_proj.weight LoRADense_0.kernel q.lora.base_module.kernel q_proj.base_layer.weight
lora_mlp.up.kernel FlaxGPT2LMHeadModule.h.c_fc.kernel head.kernel linear_pos.weight
up.proj_out.weight
"""

LEFT = """
pos_encoding PositionalEncoding_0.pe posembed_input.pos_embedding encoder.position.weight
embedder.input_embedding token_embedder.embedding embed/embeddings embed.W_E tok.weight
shared.weight decoder.logits_dense.kernel decoder.logitdense.kernel unembed.W_U embed_out.weight
lm_head.dense.weight q.lora_a q.lora_b q.lora_A.default.weight q.lora.a LoRADense_0.A
dense/lora_kernel_a q.lora_down.kernel moe.router.kernel router.classifier.weight mlp.router_weights
MoeBlock_0.gate.kernel mixer.A_log blocks.pre_attention_norm.scale blocks.RMSNorm_0.weight
blocks.ln1.g blocks.q_norm blocks.bn1.weight layer_normalization/gamma batch_stats.BatchNorm_0.mean
blocks.ls1.gamma attn.relative_position_bias_table rope.freqs_cis cache.attn.cached_key
register_tokens quantizer.codebook blocks.mixer.dt_bias
"""


def test_names_alone():
    matrix = jnp.ones((4, 4))
    names = (TAKEN + LEFT).split()
    assert [name for name in names if default_filter(name, matrix)] == TAKEN.split()


@pytest.mark.parametrize(
    ("taken", "on_purpose", "others"),
    [
        (  # MaxText's scanned mixture of experts
            {"layers.block.wi_0": (8, 2, 16, 32), "layers.block.wo": (8, 2, 32, 16)},
            {"layers.block.gate.kernel": (16, 2, 8)},
            {"layers.pre_norm.scale": (16, 2)},
        ),
        ({"moe.gate": (8, 16, 32), "moe.up": (8, 16, 32), "moe.down": (8, 32, 16)}, {}, {}),
        ({"mlp.gate.kernel": (16, 32), "mlp.up.kernel": (16, 32)}, {}, {}),
        ({"q.kernel": (16, 32)}, {"q.A": (16, 2), "q.B": (2, 32)}, {}),
        (  # a vocabulary head with any name
            {"Dense_0.kernel": (16, 16)},
            {"Dense_1.kernel": (16, 99)},
            {"Embed_0.embedding": (99, 16)},
        ),
        ({"up.kernel": (16, 64), "down.kernel": (64, 16)}, {}, {"Embed_0.embedding": (64, 16)}),
        ({"qkv.weight": (48, 16), "out.weight": (16, 16)}, {}, {"wpe.weight": (48, 16)}),
        ({"time_embed.0.weight": (8, 4)}, {}, {"time_embed.0.bias": (8,)}),
        ({"wq": (2, 4, 4)}, {}, {"bq": (2, 4), "post.weight": (2, 4), "post.bias": (2, 4)}),
        ({"value.kernel": (16, 1), "w0": (1, 16)}, {}, {"queries": (1, 5, 16)}),
    ],
)
def test_the_parameters_around_one_are_evidence(taken, on_purpose, others):
    weights = arrays(taken | on_purpose | others)
    assert weight_matrices(weights) == sorted(taken)
    assert left_out_on_purpose(weights) == set(on_purpose)
