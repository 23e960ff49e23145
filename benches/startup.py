#!/usr/bin/env python3
"""Time `kiln run` and llama.cpp to their first token on the CPU, and show their peak memory.

    PYTHONPATH=PEER startup.py model.gguf

kiln is timed from the start of its process. llama.cpp is timed from when Python has loaded it, and
tokenizes nothing, which is in its favour. Both have a context of 4096, and warm files.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time


def peer(args: argparse.Namespace) -> None:
    """Prints the seconds that llama.cpp takes."""
    import llama_cpp as llama
    from peer_bench import Context, parse, quiet

    start = time.perf_counter()
    llama.llama_log_set(quiet, None)
    llama.llama_backend_init()
    params = llama.llama_model_default_params()
    params.n_gpu_layers, params.use_extra_bufts = 0, args.as_peer == "repacking"
    model = llama.llama_model_load_from_file(args.model.encode(), params)
    if not model:
        sys.exit(f"llama.cpp could not load {args.model}")
    Context(model, parse([args.model, "--threads", str(args.threads)]), 4096, 1).prefill(0, 0, 1)
    print(time.perf_counter() - start)


def measure(command: list[str], cache: str) -> tuple[float, float]:
    """The milliseconds to the first output, or those that the peer prints, and the peak in MB."""
    start, environment = time.perf_counter(), os.environ | {"KILN_CACHE": cache}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
    assert process.stdout
    first, seconds = process.stdout.read(1), time.perf_counter() - start
    output, (_, status, usage) = first + process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return 1000 * (float(output) if "--as-peer" in command else seconds), usage.ru_maxrss * 1024e-6


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("model", help="a GGUF file with a tokenizer")
    parser.add_argument("--kiln", default=os.environ.get("KILN", "target/release/kiln"))
    parser.add_argument("--prompt", default="Hello")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--as-peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peer:
        return peer(args)

    threads = ["--threads", str(args.threads)]
    run = [args.kiln, "run", "--device", "cpu", "--raw", "-p", args.prompt, "-n", "1", *threads]
    theirs = [sys.executable, __file__, args.model, *threads, "--as-peer"]
    with tempfile.TemporaryDirectory() as cache:
        file = f"{cache}/model.kiln"
        options = ["-o", file, "--target", "cpu", "--store", "packed"]
        subprocess.run([args.kiln, "compile", args.model, *options], check=True)
        cases = {
            "kiln, from a .kiln file": ([*run, file], "off"),
            "kiln, from its cache": ([*run, args.model], cache),
            "kiln, compiling and packing": ([*run, args.model], "off"),
            "llama.cpp": ([*theirs, "repacking"], "off"),
            "llama.cpp, without repacking": ([*theirs, "mapping"], "off"),
        }
        rounds = [[measure(*case) for case in cases.values()] for _ in range(1 + args.rounds)]
    print("| start | first token, ms | peak memory, MB |\n|---|--:|--:|")
    for name, *results in zip(cases, *rounds[1:], strict=True):
        delay, peak = map(statistics.median, zip(*results, strict=True))
        print(f"| {name} | {delay:,.0f} | {peak:,.0f} |")


if __name__ == "__main__":
    main()
