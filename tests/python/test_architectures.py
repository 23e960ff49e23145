"""Each language architecture, small and random, against transformers and llama.cpp."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest
import torch
from oracles import (
    DEVICES,
    error,
    evaluate,
    kiln,
    language_model,
    logits,
    peer,
    quantize,
    reference_logits,
    refusal,
)

# Keys and values are cached in f16, and a GPU may multiply in f16.
TOLERANCE = 0.02

ORIGINAL = {"original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.6], "long_factor": [1.5, 2.0, 4.0, 8.0]}
SCALINGS = {
    "linear": {"factor": 4.0},
    "llama3": ORIGINAL | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": ORIGINAL | {"factor": 8.0, "beta_fast": 4.0},
    "longrope": ORIGINAL | {key: np.repeat(value, 2).tolist() for key, value in FACTORS.items()},
}


def rope(kind, **settings):
    return {"rope_type": kind, "rope_theta": 500.0} | SCALINGS.get(kind, {}) | settings


GEMMA = dict(head_dim=32, query_pre_attn_scalar=32, sliding_window=16)
EXPERTS = dict(moe_intermediate_size=64, num_experts=6, num_experts_per_tok=3)
DEEPSEEK = dict(
    num_key_value_heads=4,
    kv_lora_rank=64,
    qk_nope_head_dim=32,
    qk_rope_head_dim=16,
    v_head_dim=64,
    first_k_dense_replace=1,
    moe_intermediate_size=64,
    n_routed_experts=9,
    num_experts_per_tok=3,
    n_group=3,
    topk_group=2,
    routed_scaling_factor=1.5,
    rope_parameters=rope("yarn", mscale=0.7, mscale_all_dim=0.7),
)
ARCHITECTURES = {
    "llama": dict(head_dim=32, attention_bias=True, mlp_bias=True, rope_parameters=rope("llama3")),
    "ministral3": dict(
        head_dim=32,
        rope_parameters=rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
    ),
    "qwen2": dict(tie_word_embeddings=True, rope_parameters=rope("yarn")),
    "qwen3": dict(head_dim=32),
    "phi3": ORIGINAL | dict(rope_parameters=rope("longrope", partial_rotary_factor=0.5, **FACTORS)),
    "gemma2": GEMMA | dict(attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3_text": GEMMA
    | dict(
        layer_types=["sliding_attention", "full_attention"],
        rope_parameters={
            "full_attention": rope("linear"),
            "sliding_attention": rope("default", rope_theta=50.0),
        },
    ),
    "gpt2": dict(),
    "deepseek_v3": DEEPSEEK | dict(q_lora_rank=48),
    "mixtral": dict(intermediate_size=128, num_local_experts=4),
    "qwen3_moe": EXPERTS | dict(norm_topk_prob=True),
}


def decisive_tokens(model):
    """Tokens for which no router is near a tie, where rounding could pick another expert."""
    topk, margins = torch.topk, []

    def watched(values, k, *arguments, **options):
        ranked = values.sort(descending=True).values
        margins.append((ranked[..., k - 1] - ranked[..., k]).min())
        return topk(values, k, *arguments, **options)

    for seed in itertools.count():
        # More than a page of the cache, and several sliding windows.
        tokens = np.random.default_rng(seed).integers(131, size=80)
        margins.clear()
        with mock.patch("torch.topk", watched):
            reference_logits(model, tokens)
        if all(margin > 0.001 for margin in margins):
            return tokens


@pytest.fixture(scope="module", params=ARCHITECTURES)
def case(request, tmp_path_factory):
    """A model's folder, some tokens, and their logits by transformers."""
    model = language_model(request.param, **ARCHITECTURES[request.param])
    folder, tokens = tmp_path_factory.mktemp(request.param), decisive_tokens(model)
    model.save_pretrained(folder)
    return folder, tokens, reference_logits(model, tokens)


@pytest.mark.parametrize("step", [48, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("device", DEVICES)
def test_logits_are_those_of_transformers(case, device, step):
    folder, tokens, expected = case
    assert error(logits(folder, tokens, device, step), expected) < TOLERANCE


def test_gguf_means_the_same_to_llama_cpp(case, tmp_path):
    folder, tokens, expected = case
    file = quantize(folder, "f32", tmp_path / "model.gguf")
    assert error(peer(file, tokens), expected) < TOLERANCE
    assert error(logits(file, tokens), expected) < TOLERANCE


def test_two_sequences_share_a_step(case, tmp_path):
    folder, tokens, expected = case
    compiled = tmp_path / "model.kiln"
    sizes = ["--context=128", "--sequences=2", "--bucket=256,2,2"]
    kiln("compile", folder, *sizes, "--target=cpu", "-o", compiled)
    other = tokens[::-1][:70]
    inputs = {
        "tokens": [*other, *tokens],
        "positions": [*range(70), *range(80)],
        "sequences": [1] * 70 + [0] * 80,
        "pages": [[3, 0], [1, 2]],
        "wanted": [149, 109],
    }
    inputs = {name: np.int32(values) for name, values in inputs.items()}
    assert error(evaluate(compiled, inputs, "logits"), expected[[79, 39]]) < TOLERANCE


VARIANTS = {
    "mistral window": ("mistral", dict(sliding_window=16)),
    "phi3 window": ("phi3", dict(sliding_window=16)),
    "qwen2 window": ("qwen2", dict(use_sliding_window=True, sliding_window=9, max_window_layers=1)),
    "gemma3 scale": ("gemma3_text", GEMMA | dict(query_pre_attn_scalar=8, num_hidden_layers=6)),
    "raw shares": ("qwen3_moe", EXPERTS | dict(mlp_only_layers=[0])),
    "deepseek lite": ("deepseek_v2", DEEPSEEK | dict(q_lora_rank=None)),
    "deepseek groups": ("deepseek_v2", DEEPSEEK | dict(topk_method="group_limited_greedy")),
    "yarn gain": ("llama", dict(rope_parameters=rope("yarn", attention_factor=1.5))),
    "yarn untruncated": ("llama", dict(rope_parameters=rope("yarn", truncate=False))),
    "longrope short": (
        "llama",
        dict(rope_parameters=rope("longrope", original_max_position_embeddings=128)),
    ),
} | {kind: ("llama", dict(rope_parameters=rope(kind))) for kind in SCALINGS}


def respell(folder):
    """Rewrites `config.json` as transformers 4 and an editor on Windows would."""
    config = json.loads((folder / "config.json").read_text())
    config.pop("layer_types", None)
    scaling = config.pop("rope_parameters")
    if "sliding_attention" in scaling:
        config["rope_local_base_freq"] = scaling["sliding_attention"]["rope_theta"]
        scaling = scaling["full_attention"]
    config["rope_theta"], scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    config["rope_scaling"] = None if scaling["type"] == "default" else scaling
    text = json.dumps(config, indent=2)
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize("variant", VARIANTS)
def test_settings_apply_in_both_spellings(variant, tmp_path):
    model_type, settings = VARIANTS[variant]
    model = language_model(model_type, **settings)
    model.save_pretrained(tmp_path)
    tokens = decisive_tokens(model)
    found = logits(tmp_path, tokens)
    assert error(found, reference_logits(model, tokens)) < TOLERANCE
    respell(tmp_path)
    assert np.array_equal(logits(tmp_path, tokens), found)


def test_learned_positions_bound_the_context(tmp_path):
    language_model("gpt2").save_pretrained(tmp_path)
    assert "257 is more than the model's 256" in refusal("inspect", tmp_path, "--context=257")
