#!/usr/bin/env python3
"""Time a model of each family on a GPU, beside llama.cpp, and print a Markdown table.

    PYTHONPATH=PEER families.py --folder DIR

The method is that of compare.py, which also checks the logits. But all the models are loaded first,
side by side, and llama.cpp starts only once, so that a round takes well under a minute.
"""

import argparse
import atexit
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peer_bench
from compare import HERE, model_file, positive

MODELS = [
    "gpt2-medium:q8_0",
    "gemma-3-4b:q4_k_m:12",
    "phi-3-mini:q4_k_m:12",
    "qwen3-30b-a3b:q4_k_m:6",
    "gpt-oss-20b:q4_0:4",
    "deepseek-v2-lite:q4_k_m:6",
    "mamba-1.4b:q4_k_m",
    "mamba2-780m:q4_k_m",
    "nemotron-h-8b:q4_k_m:12",
    "qwen3.5-0.8b:q4_k_m",
    "rwkv6-1.6b:q4_k_m",
    "rwkv7-1.5b:q4_k_m",
]


def held(path: Path, args: argparse.Namespace) -> subprocess.Popen[str]:
    """`kiln bench`, stopped once it has loaded. It prints its heading then, and a line a test."""
    flags = f"--device {args.device} -p {args.p} -n {args.n} --repeats {args.repeats}".split()
    command = [args.kiln, "bench", str(path), *flags, *(["--profile"] if args.profiles else [])]
    with open(args.profiles / f"{path.stem}.txt" if args.profiles else "/dev/stderr", "a") as log:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
    atexit.register(process.kill)
    if not (process.stdout and process.stdout.readline()):
        raise SystemExit(f"kiln could not load {path}")
    process.send_signal(signal.SIGSTOP)
    return process


def ours(process: subprocess.Popen[str]) -> list[float]:
    process.send_signal(signal.SIGCONT)
    return [float(line.split()[-1]) for line in process.communicate()[0].splitlines()]


def theirs(path: Path, args: argparse.Namespace) -> list[float]:
    flags = [f"--device={args.device}", f"--repeats={args.repeats}", f"-p={args.p}", f"-n={args.n}"]
    return [result["tokens_per_s"] for result in peer_bench.bench([str(path), *flags])]


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="where synthetic models are kept")
    add("--kiln", default=os.environ.get("KILN", str(HERE.parent / "scripts/kiln")))
    add("--device", choices=["cpu", "vulkan"], default="vulkan")
    add("--models", default=",".join(MODELS), help="as for compare.py")
    add("-p", type=positive, default=512, help="tokens of the prompt")
    add("-n", type=positive, default=32, help="tokens to decode")
    add("--repeats", type=positive, default=5)
    add("--profiles", type=Path, metavar="DIR", help="where to write kiln's profiles")
    args = parser.parse_args()
    models = args.models.split(",")
    paths = [model_file(model, args.folder) for model in models]
    with ThreadPoolExecutor() as pool:
        processes = list(pool.map(lambda path: held(path, args), paths))
    print("| model | prefill: kiln | llama.cpp | ratio | decode: kiln | llama.cpp | ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    for model, path, process in zip(models, paths, processes, strict=True):
        pairs = zip(ours(process), theirs(path, args), strict=True)
        cells = (f"{a:,.0f} | {b:,.0f} | {a / b:.2f}" for a, b in pairs)
        print(f"| {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
