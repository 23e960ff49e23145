"""Each language architecture, small and random, against transformers and llama.cpp."""

import itertools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from llama_cpp import Llama
from oracles import (
    DEVICES,
    attempt,
    divergence,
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
from safetensors.torch import save_file
from serving import serve
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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
GPT_OSS = dict(
    head_dim=32,
    intermediate_size=128,
    sliding_window=16,
    num_local_experts=5,
    num_experts_per_tok=2,
    rope_parameters=rope("yarn"),
)
MAMBA2 = dict(num_heads=4, head_dim=32, state_size=16, n_groups=1, chunk_size=16)
# transformers gives its time steps a floor, which llama.cpp lacks.
NEMOTRON = dict(
    time_step_min=1e-12,
    head_dim=32,
    mamba_num_heads=6,
    mamba_head_dim=16,
    ssm_state_size=32,
    n_groups=2,
    chunk_size=16,
)
NEMOTRON_EXPERTS = dict(
    hybrid_override_pattern="ME*E",
    n_routed_experts=6,
    moe_intermediate_size=64,
    moe_shared_expert_intermediate_size=48,
    moe_latent_size=128,
    routed_scaling_factor=2.5,
)
QWEN35 = dict(
    head_dim=32,
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    rope_parameters=rope("default", mrope_section=[2, 1, 1], partial_rotary_factor=0.25),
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
    "mistral4": DEEPSEEK
    | dict(
        q_lora_rank=48,
        n_group=1,
        topk_group=1,
        rope_parameters=rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
    ),
    "gpt_oss": GPT_OSS,
    "mamba": dict(intermediate_size=128),
    "falcon_mamba": dict(intermediate_size=128),
    "mamba2": MAMBA2,
    "nemotron_h": NEMOTRON | dict(hybrid_override_pattern="M-*M", num_hidden_layers=4),
    "nemotron_h experts": NEMOTRON | NEMOTRON_EXPERTS | dict(num_hidden_layers=4),
    "qwen3_5_text": QWEN35,
    "qwen3_5_moe_text": QWEN35 | EXPERTS | dict(shared_expert_intermediate_size=48),
    "rwkv6": dict(),
    "rwkv7": dict(),
}
RECURRENT = ("mamba", "falcon_mamba", "nemotron", "qwen3_5", "rwkv")


def decisive_tokens(model):
    """Tokens for which no router is near a tie, where rounding could pick another expert."""
    topk, margins = torch.topk, []

    def watched(values, k, *arguments, **options):
        ranked = values.sort(descending=True).values
        if k < values.shape[-1]:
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
    model = language_model(request.param.split()[0], **ARCHITECTURES[request.param])
    folder, tokens = tmp_path_factory.mktemp(request.param.split()[0]), decisive_tokens(model)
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
    # lavapipe takes seconds for each, so it has one hybrid model unless all are asked for.
    on_vulkan = "qwen3_5_text" in case[0].name or "KILN_FULL" in os.environ
    for device in DEVICES if on_vulkan else ["cpu"]:
        check_two_sequences(case, device, tmp_path)


def check_two_sequences(case, device, tmp_path):
    folder, tokens, expected = case
    compiled, target = tmp_path / "model.kiln", tmp_path / "target.toml"
    target.write_text(kiln("devices", "--toml", "--device", device))
    sizes = ["--context=128", "--sequences=2", "--bucket=256,2,2"]
    kiln("compile", folder, *sizes, "--target", target, "-o", compiled)
    other = tokens[::-1][:70]
    inputs = {
        "tokens": [*other, *tokens],
        "positions": [*range(70), *range(80)],
        "sequences": [1] * 70 + [0] * 80,
        "pages": [[3, 0], [1, 2]],
        "wanted": [149, 109],
    }
    if folder.name.startswith(RECURRENT):
        inputs["slots"] = [0] * 70 + [1] * 80
    inputs = {name: np.int32(values) for name, values in inputs.items()}
    found = evaluate(compiled, inputs, "logits", "--device", device)
    assert error(found, expected[[79, 39]]) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "device"), [("gpt2", "vulkan"), ("gpt_oss", "cpu"), ("deepseek_v3", "cpu")]
)
def test_a_quantized_cache_takes_any_heads(model_type, device, tmp_path, monkeypatch):
    """These have heads of half a block, sinks and a window, and keys wider than the values."""
    # No other test has subgroups of 4. lavapipe's is one vector, and it crashes with a wider one.
    monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", "128")
    assert "subgroups of 8" not in kiln("devices")
    settings = ARCHITECTURES[model_type]
    if "num_experts_per_tok" in settings:
        settings = settings | dict(first_k_dense_replace=2, num_local_experts=2)
    model = language_model(model_type, **settings)
    model.save_pretrained(tmp_path)
    tokens = np.random.default_rng(0).integers(131, size=80)
    found = logits(tmp_path, tokens, device, 80, "q8_0")
    assert divergence(found, reference_logits(model, tokens)) < 1e-3


def test_the_cache_has_the_size_of_its_type(tmp_path):
    language_model("qwen3", head_dim=32).save_pretrained(tmp_path)

    def size(*options):
        report = json.loads(kiln("inspect", tmp_path, "--target=cpu", "--json", *options))
        return report["devices"][0]["state_bytes"]

    assert size("--kv-cache=q8_0,q4_0") / size() == (34 + 18) / (64 + 64)
    assert "f16, bf16, q8_0 or q4_0" in attempt("inspect", tmp_path, "--kv-cache=q5_0").stderr
    compiled = tmp_path / "model.kiln"
    kiln("compile", tmp_path, "--target=cpu", "--bucket=1,1,1", "--kv-cache=q4_0", "-o", compiled)
    assert "cache q4_0" in kiln("lower", compiled, "--target=cpu", "--stage=plan")
    assert "cache is fixed" in refusal("inspect", compiled, "--kv-cache=q8_0")


VARIANTS = {
    "mistral window": ("mistral", dict(sliding_window=16)),
    "phi3 window": ("phi3", dict(sliding_window=16)),
    "qwen2 window": ("qwen2", dict(use_sliding_window=True, sliding_window=9, max_window_layers=1)),
    "gemma3 scale": ("gemma3_text", GEMMA | dict(query_pre_attn_scalar=8, num_hidden_layers=6)),
    "raw shares": ("qwen3_moe", EXPERTS | dict(mlp_only_layers=[0])),
    "deepseek lite": ("deepseek_v2", DEEPSEEK | dict(q_lora_rank=None)),
    "deepseek groups": ("deepseek_v2", DEEPSEEK | dict(topk_method="group_limited_greedy")),
    "mistral4 groups": ("mistral4", ARCHITECTURES["mistral4"] | dict(n_group=3, topk_group=2)),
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


def join_projections_and_add_a_layer(tensors, settings):
    for both, parts in [
        ("attn_qkv_gate", "attn_qkv attn_gate"),
        ("ssm_beta_alpha", "ssm_beta ssm_alpha"),
    ]:
        rows = [tensors.pop(f"blk.0.{part}.weight") for part in parts.split()]
        tensors[f"blk.0.{both}.weight"] = np.concatenate(rows)
    tensors["blk.3.nextn.enorm.weight"] = tensors["output_norm.weight"]
    settings.update({"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1})


def edited(folder, edit):
    """A GGUF of the model in `folder`, after `edit`. Tensors of bytes are in NVFP4."""
    reader = gguf.GGUFReader(quantize(folder, "f32", folder / "plain.gguf"))
    tensors = {tensor.name: tensor.data.copy() for tensor in reader.tensors}
    architecture = reader.fields["general.architecture"].contents()
    settings = {k: v.contents() for k, v in reader.fields.items() if k.startswith(architecture)}
    edit(tensors, settings)
    writer = gguf.GGUFWriter(folder / "variant.gguf", architecture)
    writer.add_tokenizer_model("none")
    for key, value in settings.items():
        own = reader.fields[key].types if key in reader.fields else [gguf.GGUFValueType.UINT32]
        writer.add_key_value(key, value, *own)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType.NVFP4 if tensor.dtype == np.uint8 else None
        writer.add_tensor(name, tensor, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path


def rescale(tensors, settings):
    for name in ("time_mix_output", "channel_mix_value"):
        tensors[f"blk.1.{name}.weight"] /= 2
    settings["rwkv6.rescale_every_n_layers"] = 1


@pytest.mark.parametrize(
    ("model_type", "edit"), [("qwen3_5_text", join_projections_and_add_a_layer), ("rwkv6", rescale)]
)
def test_the_variants_that_llama_cpp_converts_to(model_type, edit, tmp_path):
    model = language_model(model_type, **ARCHITECTURES[model_type])
    model.save_pretrained(tmp_path)
    tokens = decisive_tokens(model)
    assert (
        error(logits(edited(tmp_path, edit), tokens), reference_logits(model, tokens)) < TOLERANCE
    )


def test_nvfp4_and_its_scales_mean_the_same_to_llama_cpp(tmp_path):
    def randomise(tensors, settings):
        random = np.random.default_rng(0)
        for name in [name for name in tensors if re.search(r"(attn_[qkv]|_exps)\.w", name)]:
            *experts, rows, depth = tensors[name].shape
            blocks = random.integers(256, size=(*experts, rows, depth // 64, 36), dtype=np.uint8)
            blocks[..., :4] = random.integers(80, 120, size=blocks[..., :4].shape)
            tensors[name] = blocks.reshape(*experts, rows, -1)
            for part in ("scale", "input_scale"):
                scales = random.uniform(2e-4, 6e-4, experts or 1)
                tensors[name.replace("weight", part)] = np.float32(scales)

    # With all experts in use, rounding cannot change the choice.
    language_model("qwen3_moe", **EXPERTS | dict(num_experts=3)).save_pretrained(tmp_path)
    file, tokens = edited(tmp_path, randomise), np.arange(40)
    assert divergence(logits(file, tokens), peer(file, tokens)) < 1e-3


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    model, packed = language_model("gpt_oss", **GPT_OSS), {}
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, depth, rows = tensor.shape
            blocks = torch.randint(256, (experts, rows, depth // 32, 16), dtype=torch.uint8)
            # Large enough for the activation to be clamped.
            scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
            tensor.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            packed[name] = tensor
    model.save_pretrained(tmp_path / "floats")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path / "packed")
    save_file(packed, tmp_path / "packed/model.safetensors")
    assert "mxfp4[" in kiln("lower", tmp_path / "packed", "--target=cpu", "--stage=plan")
    files = [
        quantize(tmp_path / name, "f32", tmp_path / f"{name}.gguf") for name in ("floats", "packed")
    ]
    floats, decoded = ({t.name: t.data for t in gguf.GGUFReader(file).tensors} for file in files)
    np.testing.assert_equal(decoded, floats)
    tokens = decisive_tokens(model)
    assert error(logits(files[1], tokens), reference_logits(model, tokens)) < TOLERANCE


@pytest.mark.parametrize("model_type", ["mamba2", "qwen3_5_text"])
def test_served_sequences_keep_their_own_recurrent_states(model_type, tmp_path):
    model = language_model(model_type, **ARCHITECTURES[model_type]).requires_grad_(False)
    model.save_pretrained(tmp_path)
    # Each token is a letter, so that a reply's text gives its ids.
    (tmp_path / "rwkv_vocab_v20230424.txt").write_text(
        "".join(f"{id} {chr(0x400 + id)!r} 2\n" for id in range(1, 131)), encoding="utf-8"
    )

    def complete(prompt):
        options = dict(model="", max_tokens=30, temperature=0, logit_bias={0: -100})
        reply = server.client.completions.create(prompt=prompt, **options)
        tokens = prompt + [ord(letter) - 0x400 for letter in reply.choices[0].text]
        assert len(tokens) == len(prompt) + 30
        rows = reference_logits(model, tokens)[len(prompt) - 1 : -1]
        chosen = rows[range(30), tokens[len(prompt) :]]
        assert (rows[:, 1:].max(1) - chosen).max() < TOLERANCE * rows.std()
        return tokens, reply.usage.prompt_tokens_details.cached_tokens

    shared = np.random.default_rng(0).integers(1, 131, size=70).tolist()
    sizes = ["--sequences=3", "--context=192", "--cache-tokens=256", "--step-tokens=32"]
    with serve(tmp_path, *sizes) as server:
        first, _ = complete(shared)
        # A state can go on from its last token, but not from an earlier one.
        assert complete([*first, 7])[1] == len(first) - 1
        assert complete([*shared, 7])[1] == 0
        # Replies are so quick that they do not always overlap enough to run out of pages.
        with ThreadPoolExecutor(6) as pool:
            for _ in range(50):
                list(pool.map(complete, [shared[:length] for length in range(50, 62, 2)]))
                if model_type == "mamba2" or server.metric("preemptions_total"):
                    break
        assert model_type == "mamba2" or server.metric("preemptions_total") > 0


def test_the_rwkv_vocabulary_gives_the_ids_of_llama_cpp(tmp_path):
    words = [
        "\n\n",
        "it's",
        '"\\',
        "th",
        "the",
        "there",
        " 窯",
        "é",
        "\u200b",
        "\U000e0001",
        "\x85",
    ]
    tokens = [bytes([byte]) for byte in range(256)] + [b"\xe7\xaa", *words]
    lines = (
        f"{id} {token!r} {len(token if isinstance(token, bytes) else token.encode())}\r\n"
        for id, token in enumerate(tokens, 1)
    )
    model = language_model("mamba", vocab_size=272, intermediate_size=128)
    model.save_pretrained(tmp_path)
    (tmp_path / "rwkv_vocab_v20230424.txt").write_bytes("".join(lines).encode())
    file = quantize(tmp_path, "f32", tmp_path / "model.gguf")
    text = "ther there 窯窯 " + "".join(words)
    expected = Llama(str(file), vocab_only=True, verbose=False).tokenize(text.encode(), False)
    assert {257, *range(258, 269)} - {261} <= set(expected)
    for source in (tmp_path, file):
        assert json.loads(kiln("tokenize", source, input=text)) == expected
    (tmp_path / "rwkv_vocab_v20230424.txt").write_text("1 'a' 1\n2 'bc' 3\n")
    assert "line 2 is damaged" in refusal("tokenize", tmp_path, input=text)


def test_learned_positions_bound_the_context(tmp_path):
    language_model("gpt2").save_pretrained(tmp_path)
    assert "257 is more than the model's 256" in refusal("inspect", tmp_path, "--context=257")
