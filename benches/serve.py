#!/usr/bin/env python3
"""Time `kiln serve` under load, beside `kiln bench` for the same batches.

    serve.py model.gguf --clients 1,8,32 -- --device vulkan

Each client streams one completion of a random prompt. Throughput is counted from the moment that
the last client has its first token, when all are decoding. Arguments after `--` go to both
commands. Last, a greedy reply is made alone, with its prompt cached and among others, to show how
much the batch changes it. Needs only the standard library.
"""

import argparse
import json
import random
import re
import selectors
import socket
import statistics
import subprocess
import sys
import time
from itertools import pairwise, takewhile

COLUMNS = ["clients", "serve", "bench", "ratio", "first p50", "p99", "between p50", "p99"]
STREAMED = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}


def prompt(length: int) -> list[int]:
    return random.choices(range(256, 20_000), k=length)


def stream_all(port: int, bodies: list[dict[str, object]]) -> tuple[list[list[float]], list[str]]:
    """The times of each stream's events, from when the calls were sent, and each stream's text."""
    selector = selectors.DefaultSelector()
    connections = [socket.create_connection(("127.0.0.1", port)) for _ in bodies]
    times: list[list[float]] = [[] for _ in bodies]
    received = [bytearray() for _ in bodies]
    start = time.perf_counter()
    for index, (connection, body) in enumerate(zip(connections, bodies, strict=True)):
        text = json.dumps(body | STREAMED)
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        connection.sendall(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
        selector.register(connection, selectors.EVENT_READ, index)
    while selector.get_map():
        for key, _ in selector.select():
            data = connections[key.data].recv(1 << 16)
            times[key.data] += [time.perf_counter() - start] * data.count(b'"text":')
            received[key.data] += data
            if not data:
                selector.unregister(key.fileobj)
                connections[key.data].close()
    for stream in received:
        if b"data: [DONE]" not in stream:
            sys.exit(f"a call failed: {stream[-300:].decode()}")
    return times, [stream.decode() for stream in received]


def measure(port: int, clients: int, args: argparse.Namespace) -> list[float]:
    """Tokens per second, then the median and the 99th percentile of both delays, in ms."""
    settings = {"max_tokens": args.n, **json.loads(args.sampling)}
    rates, firsts, gaps = [], [], []
    for repeat in range(1 + args.repeats):
        bodies = [{"prompt": prompt(args.p), **settings} for _ in range(clients)]
        times, _ = stream_all(port, bodies)
        if repeat:
            start, end = max(each[0] for each in times), max(each[-1] for each in times)
            early = sum(moment <= start for each in times for moment in each)
            rates.append((clients * args.n - early) / (end - start))
            firsts += [each[0] for each in times]
            gaps += [later - earlier for each in times for earlier, later in pairwise(each)]
    delays = [sorted(all)[int(len(all) * q)] for all in (firsts, gaps) for q in (0.5, 0.99)]
    return [statistics.median(rates), *(1000 * delay for delay in delays)]


def compare_replies(port: int, clients: int) -> None:
    """Prints how far one reply stays the same, and how much its log probabilities move."""
    greedy: dict[str, object] = {"max_tokens": 24, "temperature": 0, "logprobs": 0}
    body = greedy | {"prompt": prompt(100)}

    def reply(others: int) -> list[tuple[str, float]]:
        bodies = [greedy | {"prompt": prompt(8)} for _ in range(others)]
        events = re.findall(r"^data: (\{.*)", stream_all(port, [*bodies, body])[1][-1], re.M)
        found = [choice["logprobs"] for event in events for choice in json.loads(event)["choices"]]
        return [(each["tokens"][0], each["token_logprobs"][0]) for each in found]

    alone = reply(0)
    for name, others in [("cached", 0), (f"among {clients - 1} others", clients - 1)]:
        pairs = zip(alone, reply(others), strict=True)
        moves = [abs(a[1] - b[1]) for a, b in takewhile(lambda p: p[0][0] == p[1][0], pairs)]
        print(
            f"{name}: the first {len(moves)} of {len(alone)} tokens are the same,",
            f"with log probabilities within {max(moves, default=0):.1e}",
        )


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("model")
    parser.add_argument("options", nargs="*", help="for both commands")
    parser.add_argument("--kiln", default="target/release/kiln")
    parser.add_argument("--clients", default="1,8,32")
    parser.add_argument("-p", type=int, default=32, help="tokens in a prompt")
    parser.add_argument("-n", type=int, default=128, help="tokens in a reply")
    parser.add_argument("--sampling", default='{"temperature": 0}', help="fields of each call")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_intermixed_args()
    counts = [int(word) for word in args.clients.split(",")]
    context = max(128, -(-(args.p + args.n) // 64) * 64)
    shared = [args.model, "--context", str(context), *args.options]

    case = f"-p 0 -n {args.n} --depth {args.p} --sequences {args.clients} --repeats {args.repeats}"
    bench = subprocess.check_output([args.kiln, "bench", *shared, *case.split(), "--json"])
    unserved = {result["sequences"]: result["tokens_per_s"] for result in json.loads(bench)}

    sizes = ["--sequences", str(max(counts)), "--cache-tokens", str(context * max(counts))]
    command = [args.kiln, "serve", *shared, "--port", "0", *sizes]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = ""
            for line in server.stderr or []:
                if "listening" in line:
                    break
            else:
                sys.exit(line)
            print("".join(f"{name:>12}" for name in COLUMNS), "  (tokens/s, ms)")
            port = int(line.rsplit(":")[-1])
            for clients, limit in unserved.items():
                rate, *delays = measure(port, clients, args)
                figures = "".join(f"{x:12.2f}" for x in (rate, limit, rate / limit, *delays))
                print(f"{clients:12}{figures}", flush=True)
            compare_replies(port, max(counts))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
