"""`kiln eval`, `compile`, `lower`, `inspect`, `devices` and `cache`, and the .kiln file."""

import json
import os
import resource
import signal
import struct
import subprocess
import tomllib
import zlib
from html.parser import HTMLParser

import numpy as np
import pytest
from oracles import DEVICES, attempt, evaluate, kiln, logits, refusal
from serving import tiny_model

GRAPH = """\
# A linear layer.
symbol rows <= 8
%x = input name="x" : f32[rows, 3]
%w = weight name="w" : f32[2, 3]
%y = matmul %x %w
output "y" = %y
"""
X, W = np.arange(12).reshape(4, 3), np.array([[1, 0, -1], [2, 1, 0]])
TOKENS = [3, 1, 4, 1, 5, 9, 2, 6]


@pytest.fixture
def graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("w.npy", W)
    (tmp_path / "graph.txt").write_text(GRAPH)
    return tmp_path / "graph.txt"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def read(path):
    """A reader written from docs/kiln-file.md: the index, and the bytes that sections count in."""
    data = path.read_bytes()
    magic, version, index_length, length = struct.unpack_from("<8sIIQ", data)
    assert (magic, version, length) == (b"\x89KILN\r\n\x1a", 1, len(data))
    assert data[-4:] == struct.pack("<I", zlib.crc32(data[:-4]))
    return json.loads(data[24 : 24 + index_length]), data[-(-(24 + index_length) // 4096) * 4096 :]


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", "<f2", "<i8", ">i2", "u1"])
@pytest.mark.parametrize("order", "CF")
def test_eval_reads_arrays_as_numpy_saves_them(graph, dtype, order):
    found = evaluate(graph, {"x": X.astype(dtype, order=order), "w": W}, "y")
    assert found.dtype == np.float32
    np.testing.assert_array_equal(found, X @ W.T)


def test_eval_takes_windows_text_and_keeps_outputs_in_their_folder(graph):
    text = GRAPH.replace('"y"', '"../y"').replace("\n", "\r\n")
    graph.write_bytes(text.encode("utf-8-sig"))
    np.testing.assert_array_equal(evaluate(graph, {"x": X, "w": W}, "..%2Fy"), X @ W.T)


def test_eval_names_what_is_wrong(graph):
    def refused(*inputs):
        return refusal("eval", graph, *(f"--input={name}" for name in inputs), "-o", "out")

    np.save("long.npy", np.zeros((9, 3)))
    np.save("text.npy", np.array(["a"]))
    (graph.parent / "cut.npy").write_bytes((graph.parent / "x.npy").read_bytes()[:-1])
    assert "`x` is missing" in refused("w=w.npy")
    assert "`w` is missing" in refused("x=x.npy")
    assert "no input `z`" in refused("z=x.npy")
    assert "rows is at most 8" in refused("x=long.npy", "w=w.npy")
    assert "`w` is f32[2, 3]" in refused("x=x.npy", "w=x.npy")
    assert "not real numbers" in refused("x=text.npy")
    assert "cut.npy: it has 95 bytes" in refused("x=cut.npy")
    assert "not a .npy file" in refused("x=graph.txt")
    graph.write_text(GRAPH.replace("%x %w", "%x %v"))
    assert "graph.txt: line 5" in refused()
    assert not (graph.parent / "out").exists()


def test_a_file_follows_its_specification_and_another_build_recompiles_it(graph):
    file = graph.with_name("graph.kiln")
    kiln("compile", graph, "--weight=w=w.npy", "-o", file, "--target=h100", "--target=x86-64")
    index, data = read(file)

    def section(at):
        return data[at["start"] : at["end"]]

    assert section(index["graph"]).decode() == kiln("lower", graph, "--stage=graph")
    assert section(index["weights"]["w"]) == W.astype("<f4").tobytes()
    assert json.loads(kiln("inspect", file, "--json"))["compiled_for"] == ["h100", "x86-64"]
    np.testing.assert_array_equal(evaluate(file, {"x": X}, "y"), X @ W.T)

    # Another build's programs may be anything at all.
    other = file.read_bytes()[:-4].replace(index["build"].encode(), b"?" * len(index["build"]))
    for program in index["programs"]:
        code = section(program["program"])
        other = other.replace(code, b"\xff" * len(code))
    file.write_bytes(other + struct.pack("<I", zlib.crc32(other)))
    np.testing.assert_array_equal(evaluate(file, {"x": X}, "y"), X @ W.T)

    for damaged, message in [
        (other[:-100], "truncated"),
        (other + b"\0\0\0\0", "corrupted"),
        (other[:8] + b"\2" + other[9:], "needs a newer tensorkiln"),
        (b"<html>", "not a .kiln file"),
    ]:
        file.write_bytes(damaged)
        assert message in refusal("inspect", file)


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_model_gives_the_text_of_its_source(model, tmp_path, device, cache):
    (tmp_path / "here.toml").write_text(kiln("devices", "--toml", "--device", device))
    sized = ["--context=64", "--target", tmp_path / "here.toml"]
    kiln("compile", model, "-o", tmp_path / "m.kiln", *sized)
    run = ["-p", "Hello", "--raw", "-n", 8, "--seed", 1, "--device", device]
    ahead = kiln("run", tmp_path / "m.kiln", *run)
    assert not cache.exists(), "it was compiled again"
    assert ahead == kiln("run", model, *run, "--context=64")
    assert "context of 64, not 65" in refusal("run", tmp_path / "m.kiln", *run, "--context=65")


def test_a_weightless_file_finds_its_model_and_checks_it(model, tmp_path, cache):
    gguf, file = tmp_path / "m.gguf", tmp_path / "m.kiln"
    kiln("quantize", model, "q8_0", "-o", gguf)
    kiln("compile", gguf, "-o", file, "--weightless", "--context=64")
    index, _ = read(file)
    assert index["weights"] == {} and index["programs"][0]["packed"] is None
    expected = logits(gguf, TOKENS, step=1)
    np.testing.assert_array_equal(logits(file, TOKENS), expected)

    kiln("cache", "clear")
    moved = gguf.rename(tmp_path / "moved.gguf")
    assert "--weights" in refusal("compile", file, "-o", tmp_path / "whole.kiln")
    kiln("compile", file, "--weights", moved, "-o", tmp_path / "whole.kiln")
    np.testing.assert_array_equal(logits(tmp_path / "whole.kiln", TOKENS), expected)
    data = bytearray(moved.read_bytes())
    data[-100] ^= 1
    gguf.write_bytes(data)
    assert "other weights" in refusal("run", file, "-p", "Hello", "--raw")


def limit_files():
    """Makes writes fail as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_compile_loses_nothing(model, graph):
    old = graph.with_name("old.kiln")
    old.write_text("old")
    before = sorted(graph.parent.iterdir())
    assert "old.kiln" in refusal("compile", model, "-o", old, preexec_fn=limit_files)
    assert "`w` is missing" in refusal("compile", graph, "-o", old)
    assert "the model itself" in refusal("compile", graph, "--weight=w=w.npy", "-o", graph)
    assert (old.read_text(), graph.read_text()) == ("old", GRAPH)
    assert sorted(graph.parent.iterdir()) == before


def test_the_cache_shares_weights_and_survives_damage(model, cache, monkeypatch):
    command = ["run", model, "-p", "Hello", "--raw", "-n", 4, "--seed", 1, "--device=cpu"]
    full = attempt(*command, preexec_fn=limit_files)
    assert full.returncode == 0 and full.stderr.count("cannot keep") == 1
    assert list(cache.iterdir()) == []

    arguments = [os.environ["KILN"], *map(str, command)]
    racers = [subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [racer.communicate()[0] for racer in racers] == [full.stdout] * 2
    [weights] = cache.glob("*.weights.*")
    written = weights.stat().st_ino
    assert kiln(*command, "--context=64") == full.stdout
    assert weights.stat().st_ino == written and len(list(cache.iterdir())) == 3

    for entry in cache.iterdir():
        data = bytearray(entry.read_bytes())
        data[len(data) // 2] ^= 1
        entry.write_bytes(data)
    assert kiln(*command) == full.stdout
    read(weights)

    limit = sum(entry.stat().st_size for entry in cache.iterdir())
    monkeypatch.setenv("KILN_CACHE_LIMIT", str(limit / 2**30))
    kiln(*command, "--context=128")
    assert sum(entry.stat().st_size for entry in cache.iterdir()) <= limit

    (cache / "mine.kiln").write_text("not the cache's")
    assert weights.name in kiln("cache")
    kiln("cache", "clear")
    assert [entry.name for entry in cache.iterdir()] == ["mine.kiln"]
    for unusable in ["off", str(cache / "mine.kiln" / "below a file")]:
        monkeypatch.setenv("KILN_CACHE", unusable)
        assert kiln(*command, cwd=cache) == full.stdout
    assert [entry.name for entry in cache.iterdir()] == ["mine.kiln"]


def test_a_process_that_is_killed_while_writing_leaves_nothing_that_is_used(model, cache):
    command = ["run", model, "-p", "Hello", "--raw", "-n", 4, "--seed", 1, "--device=cpu"]

    def die_after_a_megabyte():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    assert attempt(*command, preexec_fn=die_after_a_megabyte).returncode == -signal.SIGXFSZ
    assert kiln(*command) == kiln(*command, env=os.environ | {"KILN_CACHE": "off"})
    kiln("cache", "clear")
    assert list(cache.iterdir()) == []


def test_the_cache_notices_a_changed_model(model, tmp_path, cache):
    gguf = tmp_path / "m.gguf"
    kiln("quantize", model, "f32", "-o", gguf)
    before, stat = logits(gguf, TOKENS), gguf.stat()
    with gguf.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))
    os.utime(gguf, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not np.array_equal(logits(gguf, TOKENS), before)


def test_devices_and_targets(graph):
    assert "takes the CPU, since" in kiln("devices", env={**os.environ, "VK_DRIVER_FILES": "/none"})
    assert len(tomllib.loads(kiln("devices", "--toml", "--device=vulkan"))["gpus"]) == 1
    small = graph.with_name("small.toml")
    text = '[cpu]\narchitecture = "x86_64"\nfeatures = []\n[[gpus]]\nmax_threads = 64\n'
    small.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    found = evaluate(graph, {"x": X, "w": W}, "y", "--device=vulkan", "--target", small)
    np.testing.assert_array_equal(found, X @ W.T)

    run = ["eval", graph, "--input=x=x.npy", "--weight=w=w.npy", "-o", "out", "--target", small]
    for line, message in [
        ("shared_memory = 999999999", "lacks 999999999 bytes of shared memory"),
        ("units = 0", "units is 0"),
        ("shared = 1", "line 6: unknown field `shared`"),
    ]:
        small.write_text(text + line)
        assert message in refusal(*run, "--device=vulkan")
    assert "h100" in refusal("lower", graph, "--target=h200")


def test_inspect_and_its_pictures_agree(model):
    def inspect(form):
        return kiln("inspect", model, "--target=vulkan-min", form)

    report = json.loads(inspect("--json"))
    gpu, cpu = report["devices"]
    assert (gpu["name"], cpu["name"], cpu["weights_bytes"]) == ("vulkan:0", "cpu", 0)
    assert min(gpu["weights_bytes"], gpu["state_bytes"], gpu["scratch_bytes"]) > 0
    assert report["decode"]["barriers"] > 0 and report["decode"]["dispatches"] > 0

    attributes = []
    parser = HTMLParser()
    parser.handle_starttag = lambda _, found: attributes.extend(found)
    parser.feed(inspect("--html"))
    links = {value for name, value in attributes if name in ("href", "src")}
    assert links == {f"#{value}" for name, value in attributes if name == "id"} != set()
    steps = report["decode"]["transfers"] + report["decode"]["dispatches"]
    assert steps / 2 < inspect("--dot").count("[label=") <= steps
