#!/usr/bin/env python3
"""Time each command and binding on an input, and on one ten times as large.

    wide.py
    wide.py lower eval    # only the rows whose names hold one of these words

A figure is the processor time of a whole process on one thread, with an empty cache, so it
depends little on what else the machine is doing. The rows of the bindings need the Python package
on PYTHONPATH, and examples/generate.c built as $GENERATE.
"""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
import wave
from collections.abc import Callable, Iterable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from compare import HERE, run

KILN = os.environ.get("KILN", str(HERE.parent / "scripts/kiln"))
SMOL, MINI = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
CPU = ["--device=cpu", "--threads=1"]
WORDS = " ".join(topics.values()).split()
SECONDS = 60
rng = np.random.default_rng(0)
Command = list[str]


def file(name: str, lines: Iterable[str]) -> str:
    Path(name).write_text("\n".join(lines))
    return name


def prose(words: int, start: int = 0) -> str:
    return " ".join(WORDS[at % len(WORDS)] for at in range(start, start + words))


def graph(shape: str, lines: list[str]) -> str:
    """A graph of the input %0, whose result is its last line's."""
    last = f'output "y" = {lines[-1].split()[0]}'
    return file("graph.txt", [f'%0 = input name="x" : f32[{shape}]', *lines, last])


def layers(count: int, skips: bool = False) -> str:
    """Four nodes each. With `skips`, the second half reads the first again, as a U-Net does."""
    lines = []
    for at in range(count):
        lines += [
            f'%w{at} = weight name="w{at}" : f16[32, 32]',
            f"%m{at} = matmul %{at} %w{at}",
            f"%s{at} = sin %m{at}",
            f"%{at + 1} = add %s{at} %{min(at, count - at) if skips else at}",
        ]
    return graph("2, 32", lines)


def branches(count: int) -> str:
    """Independent products of one input, each with an output."""
    lines = []
    for at in range(count):
        lines += [f'%w{at} = weight name="w{at}" : f16[32, 32]', f"%m{at} = matmul %0 %w{at}"]
        lines += [f'output "y{at}" = %m{at}']
    return graph("2, 32", [*lines, "%last = abs %0"])


def synthetic(count: int) -> str:
    script = [sys.executable, str(HERE / "synth_gguf.py"), "qwen3-0.6b", "q8_0", "model.gguf"]
    run([*script, "--layers", str(count)])
    return "model.gguf"


def evaluate(op: str, shape: list[int], *options: str, order: str = "C") -> Command:
    x = rng.standard_normal(shape, np.float32)
    np.save("x.npy", np.asfortranarray(x) if order == "F" else x)
    source = graph(str(shape)[1:-1], [f"%y = {op}"])
    return [KILN, "eval", source, "--input=x=x.npy", "-o", ".", *CPU, *options]


def tokenize(text: str) -> Command:
    file("stdin", [text])
    return [KILN, "tokenize", SMOL]


def generate(prompt: int, reply: int) -> Command:
    return [KILN, "run", SMOL, "--raw", "-p", prose(prompt), "-n", str(reply), "--seed=1", *CPU]


def transcribe(seconds: int) -> Command:
    with wave.open("sound.wav", "wb") as sound:
        sound.setparams((2, 2, 44_100, 0, "NONE", ""))
        sound.writeframes(rng.integers(-9, 9, 2 * 44_100 * seconds, np.int16).tobytes())
    return [KILN, "transcribe", "openai/whisper-tiny", "sound.wav", *CPU]


def classify(count: int) -> Command:
    from PIL import Image

    Image.fromarray(rng.integers(256, size=(1500, 2000, 3), dtype=np.uint8)).save("image.jpg")
    return [KILN, "classify", "microsoft/resnet-50", *["image.jpg"] * count, *CPU]


def serve(messages: int) -> Command:
    """A chat that grows by a turn with each call."""
    chat = [{"role": "user", "content": prose(8, 8 * turn)} for turn in range(messages)]
    calls = [{"messages": chat[: turn + 1], "max_tokens": 1} for turn in range(messages)]
    file("calls", map(json.dumps, calls))
    return [KILN, "serve", SMOL, "--port=0", *CPU]


def python(*lines: str) -> Command:
    return [sys.executable, "-c", "\n".join(["import numpy as np, tensorkiln as tk", *lines])]


def traced(count: int, calls: int) -> Command:
    return python(
        "graph = tk.Graph(); x = graph.input('x', [2, 32])",
        f"for at in range({count}): x = (x @ graph.weight(f'w{{at}}', np.eye(32))).tanh()",
        "graph.output('y', x); program = tk.compile(graph, device='cpu', threads=1)",
        f"for _ in range({calls}): program(np.ones((2, 32), np.float32))",
    )


def lower(source: str, *options: str) -> Command:
    return [KILN, "lower", source, "--target=h100", *options]


def lines(count: int) -> str:
    return file("text", (prose(12, 12 * line) for line in range(count)))


# Each has the smaller size, and the command for a size.
ROWS: dict[str, tuple[int, Callable[[int], Command]]] = {
    "lower: nodes in a chain": (10_000, lambda n: lower(layers(n // 4))),
    "lower: nodes with long skips": (10_000, lambda n: lower(layers(n // 4, skips=True))),
    "lower: nodes side by side": (10_000, lambda n: lower(branches(n // 2))),
    "lower --stage fused: nodes": (10_000, lambda n: lower(layers(n // 4), "--stage=fused")),
    "inspect --html: nodes": (10_000, lambda n: [KILN, "inspect", layers(n // 4), "--html"]),
    "compile: layers": (
        3,
        lambda n: [KILN, "compile", synthetic(n), "--target=avx2", "-o", "model.kiln"],
    ),
    "quantize: layers": (2, lambda n: [KILN, "quantize", synthetic(n), "q4_k_m", "-o", "q.gguf"]),
    "eval: elements": (5_000_000, lambda n: evaluate("relu %0", [n // 1000, 1000])),
    "eval: elements in Fortran order": (
        5_000_000,
        lambda n: evaluate("relu %0", [n // 1000, 1000], order="F"),
    ),
    "eval --check: elements": (
        500_000,
        lambda n: evaluate("softmax %0", [100, n // 100], "--check"),
    ),
    "eval: argsort of 16 rows of": (10_000, lambda n: evaluate("argsort %0", [16, n])),
    "eval: top_k of 16 rows of": (15_000, lambda n: evaluate("top_k %0 k=40", [16, n])),
    "eval: cumulative_sum of": (1_000_000, lambda n: evaluate("cumulative_sum %0", [n])),
    "eval: products of 512 x 512": (4, lambda n: evaluate("matmul %0 %0", [n, 512, 512])),
    "tokenize: words": (200_000, lambda n: tokenize(prose(n))),
    "tokenize: letters in one word": (500_000, lambda n: tokenize("ab" * (n // 2))),
    "run: words in the prompt": (150, lambda n: generate(n, 1)),
    "run: tokens in the reply": (20, lambda n: generate(20, n)),
    "bench: tokens": (
        64,
        lambda n: [KILN, "bench", SMOL, "-p", str(n), "-n", "0", "--repeats=1", *CPU],
    ),
    "serve: turns": (8, serve),
    "perplexity: chunks of 128": (
        2,
        lambda n: (
            [KILN, "perplexity", SMOL, "-f", lines(12 * n), f"--chunks={n}"]
            + ["--context=128", *CPU]
        ),
    ),
    "embed: lines": (100, lambda n: [KILN, "embed", MINI, "-f", lines(n), *CPU]),
    "classify: photos": (2, classify),
    "transcribe: seconds": (12, transcribe),
    "Python: layers traced": (1000, lambda n: traced(n, 1)),
    "Python: calls": (20_000, lambda n: traced(2, n)),
    "C: words in the prompt": (150, lambda n: [os.environ["GENERATE"], SMOL, prose(n)]),
}


def call(server: subprocess.Popen[str]) -> None:
    assert server.stderr
    address = next(word for line in server.stderr for word in line.split() if "http:" in word)
    for body in Path("calls").read_bytes().splitlines():
        url = f"{address.removesuffix('/v1')}/v1/chat/completions"
        urllib.request.urlopen(url, body).read()
    server.terminate()


def measure(command: Command) -> float:
    """Its seconds, which are infinite if it is stopped."""
    variables = {"KILN_CACHE": "off", "RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    limited = ["sh", "-c", f'ulimit -t {SECONDS}; exec "$@" <stdin >/dev/null', "-", *command]
    Path("stdin").touch()
    process = subprocess.Popen(
        limited, env=os.environ | variables, stderr=subprocess.PIPE, text=True
    )
    assert process.stderr
    if command[1] == "serve":
        call(process)
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = usage.ru_utime + usage.ru_stime
    if status and seconds < SECONDS - 1:
        sys.exit(f"{command[:2]} failed: {errors}")
    return float("inf") if status else seconds


def main() -> None:
    print("| input | size | seconds | at ten times the size | growth |")
    print("|---|--:|--:|--:|--:|")
    for name, (size, command) in ROWS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                small, large = (measure(command(n)) for n in (size, 10 * size))
            figures = f"{small:.2f} | {large:.2f} | {large / small:.1f}"
            print(f"| {name} | {size:,} | {figures} |", flush=True)


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv):
        sys.exit(__doc__)
    main()
