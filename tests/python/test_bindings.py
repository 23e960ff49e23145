"""The Python package, the C library, and every example."""

import ctypes
import doctest
import importlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import DEVICES, SMOL, evaluate, json_lines, kiln

ROOT = Path(__file__).parents[2]
QUESTION = "What is the capital of France?"
random = np.random.default_rng(0)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built():
    """The folder of the libraries and the examples. KILN_BUILT names one that is ready."""
    if "KILN_BUILT" in os.environ:
        return Path(os.environ["KILN_BUILT"])
    run("cargo", "build", "--locked", "--release", "--workspace", "--lib", "--examples", cwd=ROOT)
    return Path(os.environ["KILN"]).parent


@pytest.fixture(scope="module")
def tk(built, tmp_path_factory):
    """The package as the wheel lays it out. maturin would build every dependency again."""
    site = tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "bindings/python/tensorkiln", site / "tensorkiln")
    shutil.copy(built / "lib_native.so", site / "tensorkiln/_native.abi3.so")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        yield importlib.import_module("tensorkiln")


@pytest.fixture(scope="module")
def prefix(built, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run(ROOT / "bindings/c/install", folder, env={**os.environ, "KILN_BUILT": str(built)})
    return folder


@pytest.fixture(scope="module")
def softmax(built, tmp_path_factory):
    path = tmp_path_factory.mktemp("ahead") / "softmax.kiln"
    run(built / "examples/ahead_of_time", path)
    return path


def c_program(prefix, name, *, static=False):
    environment = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = run("pkg-config", "--cflags", "--libs", "--static", "tensorkiln", env=environment)
    flags = flags.replace("-ltensorkiln", "-l:libtensorkiln.a") if static else flags
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    run("cc", *strict, ROOT / f"examples/{name}.c", *shlex.split(flags), "-o", prefix / name)
    return prefix / name


def test_the_rust_examples(built):
    expected = torch.nn.functional.mish(torch.tensor([1.0, -1.0, 4.0, 0.0]))
    np.testing.assert_allclose(json.loads(run(built / "examples/graph")), expected, atol=1e-3)
    assert "7.up is on vulkan:0" in run(built / "examples/snapshot")
    layers = {**os.environ, "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation"}
    assert run(built / "examples/host_device", env=layers) == "[1.0, 4.0, 9.0, 16.0]\n"


@pytest.mark.parametrize("device", DEVICES)
def test_the_runtime_alone_is_small_and_gives_the_same_bits(built, softmax, tmp_path, device):
    program = tmp_path / "runtime_only"
    symbols = run("nm", built / "examples/runtime_only")
    assert "tensorkiln_runtime" in symbols
    assert "cranelift" not in symbols and "glslang" not in symbols
    run("strip", built / "examples/runtime_only", "-o", program)
    assert program.stat().st_size < 3_000_000
    found = np.float32(json.loads(run(program, softmax, device)))
    np.testing.assert_allclose(found, torch.arange(4.0).softmax(0), rtol=1e-5)
    (tmp_path / "graph.txt").write_text(kiln("lower", softmax, "--stage=graph"))
    target = {"cpu": "avx2", "vulkan": "vulkan-min"}[device]
    options = ["--device", device, "--target", target]
    compiled_now = evaluate(tmp_path / "graph.txt", {"x": np.arange(4)}, "y", *options)
    np.testing.assert_array_equal(found, compiled_now)


@pytest.mark.parametrize("static", [False, True])
def test_a_graph_from_c(prefix, softmax, static):
    found = np.float32(run(c_program(prefix, "graph", static=static), softmax).split())
    np.testing.assert_allclose(found, torch.arange(4.0).softmax(0), rtol=1e-5)


def test_c_gets_codes_and_messages(prefix, softmax):
    c = ctypes.CDLL(str(prefix / "lib/libtensorkiln.so"))
    c.kiln_last_error.restype = ctypes.c_char_p
    model, context, data = ctypes.c_void_p(1), ctypes.c_void_p(), ctypes.c_void_p()
    zero, one = ctypes.c_size_t(0), ctypes.c_size_t(1)

    def load(path, device=None):
        return c.kiln_model_load(path, device, zero, zero, ctypes.byref(model))

    assert (load(b"missing.kiln"), model.value) == (2, None)
    assert b"missing.kiln" in c.kiln_last_error()
    assert [load(None), load(b"\xff"), load(bytes(softmax), b"gpu")] == [1, 1, 1]
    assert load(bytes(softmax), b"vulkan:9") == 3
    assert load(bytes(softmax)) == c.kiln_context_new(model, ctypes.byref(context)) == 0
    c.kiln_model_free(model)
    assert c.kiln_context_input(context, b"z", ctypes.byref(data), None) == 1
    assert b"no input `z`" in c.kiln_last_error()
    assert c.kiln_context_run(context, ctypes.byref(one), one) == 1
    assert [c.kiln_context_run(None, None, zero), c.kiln_context_run(context, None, zero)] == [1, 0]
    c.kiln_context_free(context)
    c.kiln_context_free(None)


def test_every_language_generates_the_same_text(built, prefix, tk):
    expected = kiln("run", SMOL, "-p", QUESTION, "--temp=0", "-n", 64).strip()
    assert "Paris" in expected
    for command in [
        [built / "examples/generate"],
        [c_program(prefix, "generate")],
        [sys.executable, ROOT / "examples/generate.py"],
    ]:
        assert run(*command, SMOL, QUESTION).strip() == expected

    model = tk.LanguageModel(SMOL)
    chat = [{"role": "user", "content": QUESTION}]
    assert model.generate(chat, temperature=0, stop="Paris") == expected.split("Paris")[0]
    assert model.generate("1, 2, 3,", raw=True, temperature=0, max_tokens=2) == " 4"
    with pytest.raises(tk.Error, match="the context holds 4096"):
        model.generate("word " * 5000)


def test_python_embeds_as_the_command_does(tk):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A kiln fires clay.", "Hello"]
    expected = json_lines("embed", name, input="\n".join(texts))
    np.testing.assert_allclose(tk.Embedder(name).embed(texts), expected, atol=1e-6)


def test_the_python_examples(tk):
    assert run(sys.executable, ROOT / "examples/graph.py").startswith("[1. 1. 1.]\nvulkan:0")
    assert doctest.testmod(tk) == (0, 5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_network_agrees_with_pytorch(tk, tmp_path, device):
    up, down, bias = (random.normal(size=shape) / 2 for shape in [(48, 80), (5, 80), 5])
    graph = tk.Graph()
    x = graph.input("x", [graph.symbol("rows", 40), 48])
    hidden = (x.layer_norm() @ graph.weight("up", up)).gelu()
    y = hidden.linear(graph.weight("down", down)) / 8 - graph.weight("bias", bias)
    graph.output("p", y.softmax())
    graph.output("rest", (y > 0).select(1 - y, 0.5).T.slice(0, 1, 3).T.sum())
    graph.output("best", y.argmax())
    tk.save(graph, tmp_path / "m.kiln", targets=["x86-64", "vulkan-min"])
    for program in [tk.compile(model, device=device) for model in (graph, tmp_path / "m.kiln")]:
        for rows in [40, 3, 0]:
            given = random.normal(size=(48, rows)).T
            normal = torch.nn.functional.layer_norm(torch.tensor(given), [48])
            exact = (torch.nn.functional.gelu(normal @ torch.tensor(up)) @ torch.tensor(down.T)) / 8
            exact -= torch.tensor(bias)
            p, rest, best = program(x=given)
            np.testing.assert_allclose(p, exact.softmax(1), atol=2e-3)
            np.testing.assert_array_equal(best, p.argmax(1))
            kept = exact[:, 1:4].abs().amin(1) > 0.02
            summed = torch.where(exact > 0, 1 - exact, 0.5)[:, 1:4].sum(1, keepdim=True)
            np.testing.assert_allclose(rest[kept.numpy()], summed[kept], atol=0.02)


@pytest.mark.parametrize("width", [15, 16, 33, 5000])
@pytest.mark.parametrize("target", ["x86-64", "avx2", "cpu"])
@pytest.mark.parametrize("fused", [False, True])
def test_softmax_on_the_cpu_agrees_with_pytorch(tk, target, width, fused):
    graph = tk.Graph()
    x = graph.input("x", [300, width])
    graph.output("y", (x * 4).softmax() * 3 if fused else x.softmax())
    given = random.normal(0, 4, (300, width)).astype(np.float32)
    given[0], given[1, ::2], given[2, 3] = -np.inf, -np.inf, np.nan
    found = tk.compile(graph, target=target)(given)
    assert not found[0].any() and not found[1, ::2].any() and np.isnan(found[2, 3])
    exact = torch.tensor(given).double()
    exact = (exact * 4).softmax(1) * 3 if fused else exact.softmax(1)
    rows = [1, *range(3, 300)]
    np.testing.assert_allclose(found[rows], exact[rows], rtol=1e-5, atol=1e-36)


def test_state_is_kept_forked_and_restored(tk):
    graph = tk.Graph()
    total = graph.state("total", [1, 2])
    graph.output("total", total.scatter(graph.arange(1), total + graph.input("x", [1, 2])) + 0)
    program = tk.compile(graph)
    program([[1, 2]])
    saved, fork = program.state(), program.fork()
    assert (program([[1, 2]]).tolist(), fork([[5, 5]]).tolist()) == ([[2, 4]], [[5, 5]])
    fork.restore(saved)
    assert fork([[0, 1]]).tolist() == [[1, 3]]


def test_a_run_releases_the_gil(tk):
    graph = tk.Graph()
    x = graph.input("x", [1 << 20])
    for _ in range(20):
        x = x.sin()
    graph.output("y", x)
    program, given = tk.compile(graph, threads=1), np.ones(1 << 20, np.float32)
    events, interval = [], sys.getswitchinterval()

    def work():
        while not events:
            program(given)

    # Python never takes the GIL away now, so this thread goes on only if the run gives it up.
    sys.setswitchinterval(30)
    try:
        worker = threading.Thread(target=work)
        timer = threading.Timer(20, events.append, ["timed out"])
        timer.start()
        worker.start()
        events.append("released")
        worker.join()
        timer.cancel()
    finally:
        sys.setswitchinterval(interval)
    assert events == ["released"]


def test_python_names_mistakes_at_once(tk):
    graph = tk.Graph()
    x, ids = graph.input("x", [2, 3]), graph.input("ids", [1], "i32")
    with pytest.raises(tk.Error, match=r"`x` f32\[2, 3\], `w` f16\[4, 5\]"):
        x.linear(graph.weight("w", dtype="f16", shape=[4, 5]))
    with pytest.raises(tk.Error, match="another graph"):
        x + tk.Graph().input("x", [2, 3])
    graph.output("y", x.gather(ids))
    program = tk.compile(graph)
    assert program(np.eye(2, 3), ids=[1]).tolist() == [[0, 1, 0]]
    with pytest.raises(tk.Error, match=r"`x` is f32\[2, 3\], not \[3, 2\]"):
        program(np.eye(3, 2), [1])
    with pytest.raises(tk.Error, match="32-bit integer"):
        program(np.eye(2, 3), [2**40])
    with pytest.raises(TypeError, match="ids"):
        program(np.eye(2, 3), idz=[1])


def test_python_snapshots_and_queries_need_no_weights(tk, tmp_path):
    graph = tk.Graph()
    x = graph.input("x", [1, 4096])
    graph.output("y", x.linear(graph.weight("w", dtype="q4_k", shape=[1 << 16, 4096])).silu())
    (tmp_path / "graph.txt").write_text(str(graph))
    assert tk.snapshot(graph, "h100") == kiln("lower", tmp_path / "graph.txt", "--target=h100")
    plan = tk.inspect(graph, "h100")
    [kernel] = plan.buckets[0].touching("w")
    assert (kernel.device, kernel.writes) == ("vulkan:0", ["y"])
    assert 1 <= plan.devices[0].peak_bytes / (2**28 * 4.5 / 8) < 1.05
