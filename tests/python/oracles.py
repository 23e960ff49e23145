"""Runs kiln, transformers and llama.cpp on the same models, for the tests that compare them."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import llama_cpp
import numpy as np
import torch
import transformers
from rwkv import Rwkv

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ["cpu", "vulkan"]
# Real English that every Python has: a chapter of its language reference.
PROSE = " ".join(topics["objects"].split() + topics["execmodel"].split())
TINY = dict(
    vocab_size=131,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
    pad_token_id=None,
    bos_token_id=None,
    eos_token_id=None,
)

torch.set_grad_enabled(False)
# Its threads spin at barriers, which takes several times as long when other tests have a core.
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()


def attempt(*arguments, **options):
    command = [os.environ["KILN"], *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def kiln(*arguments, **options):
    """The output of a command that must succeed."""
    result = attempt(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def json_lines(*arguments, **options):
    return [json.loads(line) for line in kiln(*arguments, **options).splitlines()]


def refusal(*arguments, **options):
    """The one line that a command must fail with."""
    result = attempt(*arguments, **options)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    [line] = result.stderr.splitlines()
    return line


def evaluate(model, inputs, output, *options):
    with tempfile.TemporaryDirectory() as folder:
        for name, array in inputs.items():
            np.save(f"{folder}/input-{name}.npy", array)
        named = [f"--input={name}={folder}/input-{name}.npy" for name in inputs]
        kiln("eval", model, *named, "-o", folder, *options)
        return np.load(f"{folder}/{output}.npy")


def logits(model, tokens, device="cpu", step=512, kv_cache=None):
    inputs, options = {"tokens": np.int32(tokens)}, ["--device", device, "--step", step]
    return evaluate(model, inputs, "logits", *options, *["--kv-cache", kv_cache] * bool(kv_cache))


def reference_logits(model, tokens):
    return model(torch.tensor(np.int64(tokens))[None]).logits[0].numpy()


def randomised(kind, model_type, **settings):
    """A model in which every weight, norm and bias is large enough to matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = kind.from_config(config, attn_implementation="eager").float().eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2.0)
        elif tensor.dim() > 1 and tensor.is_floating_point():
            tensor.normal_(0.0, (tensor[0, 0] if "experts" in name else tensor[0]).numel() ** -0.5)
        elif tensor.is_floating_point():
            tensor.add_(0.3 * torch.randn_like(tensor))
    return model


def language_model(model_type, **settings):
    if model_type.startswith("rwkv"):
        return Rwkv(model_type)
    # transformers lists Mistral 4 among the models that read images.
    reads_images = model_type == "mistral4"
    kind = (
        transformers.AutoModelForImageTextToText
        if reads_images
        else transformers.AutoModelForCausalLM
    )
    return randomised(kind, model_type, **(TINY | settings))


def error(found, expected):
    """The largest difference, in standard deviations of what is expected."""
    assert np.shape(found) == np.shape(expected)
    return np.abs(np.subtract(found, expected)).max() / np.std(expected)


def divergence(found, exact):
    """The mean KL divergence of the rows of two arrays of logits."""

    # Row by row, since a real vocabulary's arrays of f64 are far larger than the cache.
    def of_row(*rows):
        found, exact = (torch.tensor(row).double().log_softmax(-1) for row in rows)
        return (exact.exp() @ (exact - found)).item()

    return np.mean([of_row(*rows) for rows in zip(found, exact, strict=True)])


@llama_cpp.llama_log_callback
def log_errors(level, text, _):
    if b"error" in text:
        sys.stderr.write(text.decode(errors="replace"))


llama_cpp.llama_log_set(log_errors, None)
llama_cpp.llama_backend_init()


def peer(path: Path, tokens, embed=False, kv_cache=None):
    """llama.cpp's logits for each token, or with `embed` its vector for the whole text."""
    settings = llama_cpp.llama_model_default_params()
    settings.n_gpu_layers = 0
    # Its plain kernels, which every CPU has, and not those for AMX or for repacked weights.
    settings.use_extra_bufts = False
    model = llama_cpp.llama_model_load_from_file(bytes(path), settings)
    assert model, f"llama.cpp cannot load {path}"
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = len(tokens)
    settings.n_threads = settings.n_threads_batch = 1
    settings.embeddings = embed
    # Its flash attention sums in f16 on the CPU, which would make it a worse oracle.
    settings.flash_attn_type = 0
    if kv_cache:
        settings.flash_attn_type = 1
        settings.type_k = settings.type_v = gguf.GGMLQuantizationType[kv_cache.upper()]
    context = llama_cpp.llama_init_from_model(model, settings)
    batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for at, token in enumerate(tokens):
        batch.token[at], batch.pos[at], batch.logits[at] = token, at, True
        batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
    assert llama_cpp.llama_decode(context, batch) == 0
    if embed:
        data = llama_cpp.llama_get_embeddings_seq(context, 0)
        shape = (llama_cpp.llama_model_n_embd(model),)
    else:
        data = llama_cpp.llama_get_logits(context)
        vocabulary = llama_cpp.llama_model_get_vocab(model)
        shape = (len(tokens), llama_cpp.llama_vocab_n_tokens(vocabulary))
    result = np.ctypeslib.as_array(data, shape).copy()
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return result


def peer_quantize(source: Path, mix, target: Path):
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.nthread = 1
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix.upper()}")
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)) == 0
    return target


def quantize(source, mix, target: Path):
    kiln("quantize", source, mix, "-o", target)
    return target
