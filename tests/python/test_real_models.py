"""Trained language and embedding models against transformers and llama.cpp."""

import json

import numpy as np
import pytest
import torch
from oracles import (
    DEVICES,
    PROSE,
    SMOL,
    divergence,
    error,
    json_lines,
    kiln,
    logits,
    peer,
    peer_quantize,
    quantize,
    reference_logits,
    refusal,
)
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A kiln fires clay.", "", "Ein Ofen brennt Ton, schön heiß.", PROSE[:1500], PROSE[:1200]]


@pytest.fixture(autouse=True)
def optimised_shaders(monkeypatch):
    monkeypatch.delenv("GALLIVM_PERF")


def exact(name, count):
    """Real tokens, and their logits in f32."""
    tokens = AutoTokenizer.from_pretrained(name).encode(PROSE[:3000])[:count]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return tokens, reference_logits(model, tokens)


@pytest.fixture(scope="module")
def smol():
    return exact(SMOL, 256)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def floats(folder):
    return quantize(SMOL, "f16", folder / "f16.gguf")


@pytest.fixture(scope="module")
def quantized(folder, floats, smol):
    """A quantized file, with the exact logits of its weights."""
    file = quantize(floats, "q4_0", folder / "q4_0.gguf")
    return file, peer(quantize(file, "f32", folder / "decoded.gguf"), smol[0])


@pytest.mark.parametrize("device", DEVICES)
def test_smollm_agrees_with_transformers(smol, device):
    tokens, expected = smol
    assert divergence(logits(SMOL, tokens, device), expected) < 1e-3


@pytest.mark.parametrize(("device", "count"), [("cpu", 80), ("vulkan", 8)])
def test_decoding_agrees_with_prefill(smol, device, count):
    tokens, expected = smol
    assert divergence(logits(SMOL, tokens[:count], device, step=1), expected[:count]) < 1e-3


@pytest.mark.parametrize("device", DEVICES)
def test_quantized_file_is_as_close_to_exact_as_in_llama_cpp(smol, quantized, device):
    (tokens, _), (file, expected) = smol, quantized
    limit = 1.1 * divergence(peer(file, tokens), expected)
    assert divergence(logits(file, tokens, device), expected) <= limit


@pytest.mark.parametrize("kv_cache", ["q8_0", "q4_0"])
def test_a_smaller_cache_costs_no_more_than_in_llama_cpp(smol, floats, kv_cache):
    tokens, expected = smol
    limit = 1.1 * divergence(peer(floats, tokens, kv_cache=kv_cache), expected)
    assert divergence(logits(floats, tokens, kv_cache=kv_cache), expected) <= limit


def test_our_quantization_loses_no_more_than_that_of_llama_cpp(floats, quantized, folder):
    """On one passage, either can be ahead by chance."""
    files = [quantized[0], peer_quantize(floats, "q4_0", folder / "theirs.gguf")]
    losses = []
    for tokens in np.reshape(AutoTokenizer.from_pretrained(SMOL).encode(PROSE)[:1536], (6, -1)):
        expected = logits(floats, tokens)
        losses.append([divergence(logits(file, tokens), expected) for file in files])
    ours, theirs = np.mean(losses, axis=0)
    assert ours <= theirs


def test_perplexity_and_divergence(smol, floats, quantized):
    (tokens, expected), (file, decoded) = smol, quantized
    arguments = ["--base", floats, "--context=256", "--chunks=1", "--device=cpu", "--json"]
    report = json.loads(kiln("perplexity", file, *arguments, input=PROSE))
    loss = torch.nn.functional.cross_entropy(
        torch.tensor(expected[128:-1]), torch.tensor(tokens[129:])
    )
    assert report["tokens"] == 127
    assert report["base_perplexity"] == pytest.approx(loss.exp().item(), rel=0.01)
    expected = divergence(decoded[128:-1], expected[128:-1])
    assert report["kl_divergence"] == pytest.approx(expected, rel=0.1)
    assert "3 tokens or more" in refusal("perplexity", file, input="Hi")


def test_gpt2_agrees_with_transformers():
    tokens, expected = exact("openai-community/gpt2", 64)
    assert divergence(logits("openai-community/gpt2", tokens), expected) < 1e-3


@pytest.fixture(scope="module")
def hidden():
    """MiniLM's tokens and hidden states for each text."""
    model, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    texts = [tokenizer.encode(text) for text in TEXTS]
    return [(text, model(torch.tensor([text])).last_hidden_state[0].numpy()) for text in texts]


def embed(model, *options, texts=TEXTS):
    return json_lines("embed", model, *options, input="\ufeff" + "\r\n".join([*texts, " ", ""]))


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("device", DEVICES)
def test_minilm_agrees_with_transformers(hidden, device):
    expected = [unit(states.mean(0)) for _, states in hidden]
    assert error(embed(MINILM, "--device", device), expected) < 0.02


def test_other_poolings(hidden):
    for pooling, rows in [("none", slice(None)), ("cls", 0), ("last", -1)]:
        found = embed(MINILM, "--device=cpu", "--pooling", pooling, "--normalize=false")
        for vector, (_, states) in zip(found, hidden, strict=True):
            assert error(vector, states[rows]) < 0.02


def test_bert_gguf_means_the_same_to_llama_cpp(hidden, tmp_path):
    file = quantize(MINILM, "f32", tmp_path / "bert.gguf")
    expected = [unit(states.mean(0)) for _, states in hidden]
    assert error(unit(peer(file, hidden[0][0], embed=True)), expected[0]) < 0.02
    many = embed(file, "--device=cpu", texts=TEXTS[:3] * 30)
    assert error(many, expected[:3] * 30) < 0.02


def test_a_decoder_embeds_by_its_last_token():
    tokens = AutoTokenizer.from_pretrained(SMOL).encode(TEXTS[0])
    model = AutoModel.from_pretrained(SMOL, dtype=torch.float32)
    expected = model(torch.tensor([tokens])).last_hidden_state[0, -1].numpy()
    found = embed(SMOL, "--device=cpu", "--context=64", texts=[TEXTS[2], TEXTS[0]])
    assert error(found[1], unit(expected)) < 0.02


def test_a_long_text_is_refused_with_both_lengths():
    message = refusal("embed", MINILM, "-p", "fine", "-p", "word " * 600, "--device=cpu")
    assert all(part in message for part in ["text 2", "602", "512"])
