"""Starts `kiln serve` on loopback, and makes a model small enough to serve thousands of calls."""

import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import openai
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

KILN = os.environ["KILN"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def kiln(*arguments, stdin=""):
    """Runs a command. Its input and output pass as they are, line ends included."""
    done = subprocess.run([KILN, *map(str, arguments)], input=stdin.encode(), capture_output=True)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def tiny_model(folder, template=None):
    """A random two-layer Llama with SmolLM2's tokenizer."""
    folder.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOL, name), folder / name)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    width, vocabulary, random = 32, 49152, np.random.default_rng(0)
    shapes = {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width)}
    shapes["model.norm"] = (width,)
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.self_attn.{name}_proj": (width, width) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
        shapes |= {f"{layer}.{name}_layernorm": (width,) for name in ("input", "post_attention")}
    weights = {
        f"{name}.weight": (random.normal(0, 0.3, shape) + (len(shape) == 1)).astype(np.float16)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
        "vocab_size": vocabulary,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log

        def port():
            assert process.poll() is None, log.read_text()
            return re.search(r"listening on http://127\.0\.0\.1:(\d+)\n", log.read_text())

        self.port = int(wait_until(port)[1])
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.client = openai.OpenAI(base_url=self.url, api_key="none", max_retries=0)

    def send(self, path, body=None, headers=None, method=None):
        """Starts a call, and gives its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        return connection

    def call(self, *arguments, **options):
        """The status and the text of a call."""
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        return int(re.search(rf"^kiln_{name} (\d+)$", self.call("/metrics")[1], re.M)[1])

    def wait_for_idle(self):
        gauges = ("requests_admitted", "requests_running", "requests_waiting", "cache_pages_in_use")
        wait_until(lambda: not any(map(self.metric, gauges)), 30)


@contextlib.contextmanager
def serve(model, *options):
    with tempfile.NamedTemporaryFile() as log:
        device = [] if "--device" in options else ["--device", "cpu"]
        command = [KILN, "serve", model, "--port", 0, *device, *options]
        with subprocess.Popen(list(map(str, command)), stderr=log) as process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.kill()
