#!/usr/bin/env python3
"""Time decoding in each weight format, beside llama.cpp, and print a Markdown table.

    PYTHONPATH=PEER formats.py --device vulkan
    PYTHONPATH=PEER formats.py --shape qwen3-0.6b --formats q5_0,nvfp4 -n 16

Every matrix of a model has the one format. A step is taken to read the whole file, as it does
when the embedding is the output matrix too.
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peer_bench
from compare import HERE, positive, run
from synth_gguf import SHAPES, TYPES

REFERENCE = "q4_k"


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("--shape", choices=[name for name in SHAPES if SHAPES[name].tied], default="llama-3.2-3b")
    add("--layers", type=positive, default=8)
    add("--formats", default=",".join(TYPES), help="separated by commas")
    add("--device", choices=["cpu", "vulkan"], default="cpu")
    add("-n", type=positive, default=128, help="tokens to decode")
    add("--kiln", default=os.environ.get("KILN", str(HERE.parent / "scripts/kiln")))
    args = parser.parse_args()
    formats = list(dict.fromkeys([REFERENCE, *args.formats.split(",")]))
    flags = ["--device", args.device, "-p", "0", "-n", str(args.n)]

    with tempfile.TemporaryDirectory() as folder:

        def write(name: str) -> Path:
            file = Path(folder, f"{name}.gguf")
            command = [sys.executable, str(HERE / "synth_gguf.py"), args.shape, name, str(file)]
            run([*command, "--pure", "--layers", str(args.layers)])
            return file

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            files = list(pool.map(write, formats))
        print(f"| format | tokens/s | GB/s | of {REFERENCE}'s | llama.cpp, tokens/s | ratio |")
        print("|---|--:|--:|--:|--:|--:|")
        rates = {}
        for name, file in zip(formats, files, strict=True):
            command = [args.kiln, "bench", str(file), "--json", *flags]
            [result] = json.loads(run(command, os.environ | {"KILN_CACHE": "off"}))
            [peer] = peer_bench.bench([str(file), *flags])
            ours, theirs = result["tokens_per_s"], peer["tokens_per_s"]
            rate = rates[name] = ours * file.stat().st_size / 1e9
            cells = [name, f"{ours:,.1f}", f"{rate:,.0f}", f"{rate / rates[REFERENCE]:.0%}"]
            print(f"| {' | '.join(cells)} | {theirs:,.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
