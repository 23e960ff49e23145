"""Model files as others write them, and as failed downloads leave them."""

import json
import os
import shutil
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import gguf
import numpy as np
import pytest
import torch
from oracles import (
    error,
    kiln,
    language_model,
    logits,
    quantize,
    reference_logits,
    refusal,
)
from safetensors.torch import load_file, save_file

TOKENS = np.arange(1, 20)


@pytest.fixture(scope="module")
def model():
    return language_model("llama")


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    """A folder with the model as safetensors, and as `model.gguf`."""
    folder = tmp_path_factory.mktemp("original")
    model.save_pretrained(folder)
    quantize(folder, "f32", folder / "model.gguf")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def rewrite(folder, change=lambda writer: None, omit=None, **options):
    """Writes `model.gguf` again as `new.gguf`, with the gguf package."""
    reader = gguf.GGUFReader(folder / "model.gguf")
    writer = gguf.GGUFWriter(folder / "new.gguf", "llama", **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0])
    change(writer)
    for tensor in reader.tensors:
        if tensor.name != omit:
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "new.gguf"


def patch(file, offset, layout, value):
    data = bytearray(file.read_bytes())
    struct.pack_into(layout, data, offset, value)
    file.write_bytes(data)


def configure(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


def test_old_version_with_odd_alignment_widths_and_arrays(model, folder):
    def change(writer):
        writer.add_custom_alignment(256)
        writer.add_uint8("llama.block_count", 2)
        writer.add_int64("llama.embedding_length", 64)
        writer.add_float64("llama.rope.freq_base", 10000.0)
        writer.add_array("llama.attention.head_count", [4, 4])
        writer.add_array("llama.attention.head_count_kv", [2, 2])
        writer.add_array("unknown.nested", [["a"], ["b", "c"]])

    file = rewrite(folder, change)
    patch(file, 4, "<I", 2)
    assert error(logits(file, TOKENS), reference_logits(model, TOKENS)) < 0.02


def test_split_gguf_loads_from_any_part_and_names_a_missing_one(model, folder):
    rewrite(folder, split_max_tensors=8)
    first, second, third = sorted(folder.glob("new-*.gguf"))
    assert error(logits(second, TOKENS), reference_logits(model, TOKENS)) < 0.02
    third.unlink()
    assert f"{third}: part 3 of 3 is missing" in refusal("inspect", first)
    assert "one of 3 parts" in refusal("inspect", first.rename(folder / "renamed.gguf"))


def test_sharded_safetensors_behind_links(model, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    model.save_pretrained(blobs, max_shard_size="100KB")
    snapshot.mkdir()
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert error(logits(snapshot, TOKENS), reference_logits(model, TOKENS)) < 0.02
    [shard] = blobs.glob("model-00002-of-*")
    shard.unlink()
    assert shard.name in refusal("inspect", snapshot)


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (lambda data: data[:-1000], "truncated"),
        (lambda data: data[:200], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (lambda data: b"\n<!DOCTYPE html><html>Sign in</html>", "HTML"),
        (lambda data: b"PK\x03\x04" + bytes(range(200)), "is not a"),
    ],
)
def test_a_failed_download_is_named(folder, name, contents, cause):
    file = folder / name
    file.write_bytes(contents(file.read_bytes()))
    message = refusal("inspect", file if name.endswith("gguf") else folder)
    assert name in message and cause in message


def test_impossible_numbers_are_refused(folder):
    file = folder / "model.gguf"
    data, name = file.read_bytes(), b"token_embd.weight"
    rank = data.index(name) + len(name)
    for offset, layout, value, cause in [
        (4, "<I", 4, "version 4"),
        (4, ">I", 3, "big-endian"),
        (8, "<Q", 1 << 62, "damaged"),
        (16, "<Q", 1 << 62, "damaged"),
        (24, "<Q", (1 << 64) - 1, "damaged"),
        (rank, "<I", 1 << 31, "damaged"),
        (rank + 4, "<Q", 1 << 63, "impossible shape"),
        (rank + 4, "<Q", 0, "impossible shape"),
        (rank + 20, "<I", 999, "number 999"),
        (rank + 20, "<I", 12, "whole q4_k blocks"),
        (rank + 24, "<Q", (1 << 64) - 32, "truncated or damaged"),
    ]:
        file.write_bytes(data)
        patch(file, offset, layout, value)
        assert cause in refusal("inspect", file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.add_string("general.architecture", "hyena"), "`hyena` is not supported"),
        (lambda w: w.add_string("llama.rope.scaling.type", "novel"), "scaling `novel`"),
        (lambda w: w.add_string("llama.block_count", "two"), "`llama.block_count` is not"),
        (lambda w: w.add_uint32("llama.block_count", 3), "should have 3 layers"),
        (lambda w: w.add_uint32("llama.attention.head_count", 0), "`attention.head_count` is 0"),
        (lambda w: w.add_uint32("llama.attention.head_count_kv", 4), "do not fit"),
        (lambda w: w.add_tensor("blk.0.novel.weight", np.ones(4, "f")), "`blk.0.novel.weight`"),
    ],
)
def test_wrong_settings_are_named(folder, change, cause):
    assert cause in refusal("inspect", rewrite(folder, change))


def test_a_missing_tensor_is_named(folder):
    for name in ["blk.1.attn_k.weight", "blk.0.ffn_gate.weight"]:
        assert f"`{name}` is missing" in refusal("inspect", rewrite(folder, omit=name))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "hyena"}, "`hyena` is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "scaling `dynamic`"),
        ({"rope_scaling": {"type": "novel"}}, "scaling `novel`"),
        ({"hidden_act": "relu"}, "`relu` is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 2**32 + 2}, "num_hidden_layers"),
    ],
)
def test_a_configuration_is_never_ignored(folder, settings, cause):
    configure(folder, **settings)
    assert cause in refusal("inspect", folder)


def test_an_untied_model_without_its_head_is_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items() if "lm_head" not in name}
    save_file(tensors, folder / "model.safetensors")
    assert "`output.weight` is missing" in refusal("inspect", folder)


def test_the_text_model_of_a_multimodal_folder(model, folder):
    tensors = load_file(folder / "model.safetensors")
    tensors = {f"language_model.{name}": tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors | {"vision_tower.a.weight": torch.ones(2)}, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    assert error(logits(folder, TOKENS), reference_logits(model, TOKENS)) < 0.02


@pytest.fixture
def hub(tmp_path):
    """A hub on loopback with one repository, `some/model`: its files, log and variables."""
    files, log = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            log.append((self.path, self.headers["Range"]))
            listing = json.dumps({"sha": "1", "siblings": [{"rfilename": name} for name in files]})
            pages = {f"/some/model/resolve/1/{name}": files[name].read_bytes() for name in files}
            for revision in ["main", "1"]:
                pages[f"/api/models/some/model/revision/{revision}"] = listing.encode()
            start = int((self.headers["Range"] or "0").strip("bytes=-"))
            page = pages.get(self.path, b"")[start:]
            self.send_response(404 if not page else 206 if start else 200)
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            # The line is bad whenever a file of this name is asked for from its start.
            self.wfile.write(page[:1000] if "flaky" in self.path and not start else page)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield files, log, os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home")}
        server.shutdown()


def test_a_name_is_downloaded_once(hub, model, tmp_path):
    files, log, env = hub
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    files |= {file.name: file for file in (tmp_path / "shards").iterdir()}
    files["unused.safetensors"] = files["config.json"]
    graph = kiln("lower", "some/model", "--stage=graph", env=env)
    assert graph == kiln("lower", tmp_path / "shards", "--stage=graph")
    assert not any("unused" in path for path, _ in log)
    log.clear()
    assert kiln("lower", "some/model", "--stage=graph", env=env) == graph
    assert "No such file" in refusal("inspect", "some/model.gguf", env=env)
    assert log == []
    assert "404" in refusal("inspect", "some/other", env=env)


def test_a_tag_picks_a_gguf(hub, folder):
    files, log, env = hub
    rewrite(folder, split_max_tensors=8)
    files |= {f"F32/{file.name}": file for file in folder.glob("new-*.gguf")}
    files["model.BF16.gguf"] = quantize(folder, "bf16", folder / "bf16.gguf")
    files["model-Q4_K_M.gguf"] = quantize(folder, "q4_k_m", folder / "q4.gguf")
    for tag, dtype in [("", "q5_0"), (":bf16", "bf16"), (":F32", "f32")]:
        assert f"{dtype}[96, 64]" in kiln("lower", "some/model" + tag, "--stage=graph", env=env)
        log.clear()
        kiln("lower", "some/model" + tag, "--stage=graph", env=env)
        assert log == []
    assert "model.BF16.gguf" in refusal("inspect", "some/model:f16", env=env)


def test_an_interrupted_download_goes_on(hub, folder, tmp_path):
    files, log, env = hub
    files["flaky.gguf"] = folder / "model.gguf"
    assert "try again" in refusal("inspect", "some/model", env=env)
    kiln("inspect", "some/model", env=env)
    assert log[-1] == ("/some/model/resolve/1/flaky.gguf", "bytes=999-")
    [saved] = (tmp_path / "home").rglob("flaky*")
    assert saved.read_bytes() == files["flaky.gguf"].read_bytes()


def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, folder):
    files, log, env = hub
    configure(folder, model_type="hyena")
    files |= {name: folder / name for name in ["config.json", "model.safetensors"]}
    assert "`hyena` is not supported" in refusal("inspect", "some/model", env=env)
    assert not any("safetensors" in path for path, _ in log)
