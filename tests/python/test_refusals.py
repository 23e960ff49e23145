"""Whichever command meets a bad model or too long a prompt, it says so in one line, and exits 1."""

import numpy as np
import pytest
from oracles import kiln, refusal
from serving import tiny_model

COMMANDS = {
    "run": ["-p", "Hello", "-n", "1", "--device", "cpu"],
    "eval": ["--input", "tokens=tokens.npy", "-o", "results", "--device", "cpu"],
    "bench": ["-p", "1", "-n", "1", "--device", "cpu"],
    "lower": ["--target", "h100"],
    "inspect": ["--target", "avx2"],
    "compile": ["--target", "avx2", "-o", "results"],
    "quantize": ["q8_0", "-o", "results"],
    "tokenize": [],
}
# A file, and a word that its message must have.
BAD = {
    "missing.gguf": "no such",
    "empty.gguf": "empty",
    "cut-in-header.gguf": "truncated",
    "cut-in-weights.gguf": "truncated",
    "cut/": "truncated",
    "pointer.gguf": "lfs",
    "page.gguf": "html",
    "noise.gguf": "gguf",
    "bare/": "config.json",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusals")
    np.save(folder / "tokens.npy", np.arange(70, dtype=np.int32))
    (folder / "bare").mkdir()
    tiny_model(folder / "cut")
    kiln("quantize", "cut/", "q8_0", "-o", "good.gguf", cwd=folder)
    good, tensors = (folder / "good.gguf").read_bytes(), folder / "cut/model.safetensors"
    tensors.write_bytes(tensors.read_bytes()[:-100])
    for name, content in {
        "empty": b"",
        "cut-in-header": good[:1000],
        "cut-in-weights": good[:-100],
        "pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
        "page": b"<!DOCTYPE html>\n<html><body>Not Found</body></html>\n",
        "noise": np.random.default_rng(0).bytes(5000),
    }.items():
        (folder / f"{name}.gguf").write_bytes(content)
    return folder


@pytest.mark.parametrize("name", BAD)
def test_a_bad_model_is_named_with_the_cause(folder, name):
    for command, options in COMMANDS.items():
        line = refusal(command, name, *options, cwd=folder, input="")
        assert name.rstrip("/") in line, command
        assert BAD[name] in line.replace(name, "").lower(), command
        assert not (folder / "results").exists(), command


@pytest.mark.parametrize(
    "command", [["run", "--raw", "-p", " a" * 70, "--device", "cpu"], ["eval", *COMMANDS["eval"]]]
)
def test_a_prompt_longer_than_the_context_is_refused_with_both_lengths(folder, command):
    line = refusal(*command, "good.gguf", "--context", "64", cwd=folder)
    assert "70" in line and "64" in line
