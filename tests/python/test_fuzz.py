"""Seeded damage to each kind of file that kiln parses itself. A command must then work, or refuse
in one line, and use little memory. KILN_FUZZ=START:END picks the seeds, for a longer search."""

import json
import os
import re
import struct
import subprocess
import zlib
from collections import Counter
from pathlib import Path
from random import Random

import gguf
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
SEEDS = range(*map(int, os.environ.get("KILN_FUZZ", "0:100").split(":")))
NUMBERS = [0, 1, 2, 3, 7, 31, 32, 33, 64, 255, 65537, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
RUN = ["run", "-p", "Hi", "-n", "2", "--temp=0", "--device=cpu", "--threads=1"]


def verdict(file, command):
    """Whether the command took the file."""
    environment = os.environ | {"KILN_CACHE": "off", "KILN_LOG": "error", "RAYON_NUM_THREADS": "1"}
    # A hang or a large allocation becomes a crash.
    limited = f'ulimit -t 20 -d {200 << 10}; exec "$@"'
    arguments = ["bash", "-c", limited, "-", os.environ["KILN"], *command, file]
    done = subprocess.run(arguments, env=environment, capture_output=True)
    lines = done.stderr.decode().splitlines()
    if done.returncode == 0 or (done.returncode, len(lines)) == (1, 1):
        return done.returncode == 0
    return f"status {done.returncode}: {' '.join(lines[:3])}"


def search(file, damage, *commands):
    verdicts, faults = Counter(), []
    for seed in SEEDS:
        file.write_bytes(damage(Random(seed)))
        found = verdict(file, commands[seed % len(commands)])
        verdicts[found] += 1
        if isinstance(found, str):
            faults.append(f"{file.rename(file.with_stem(str(seed)))}: {found}")
    assert not faults, "\n".join(faults)
    assert min(verdicts[True], verdicts[False]) >= len(SEEDS) // 20, "the damage is one-sided"


def reworded(text, random, others):
    """`text` with a number changed, or a word replaced by one of `others`, dropped or doubled."""
    numbers = list(re.finditer(r"(?<![\w%])\d+", text))
    if numbers and random.random() < 0.6:
        found, new = random.choice(numbers), str(random.choice(NUMBERS))
    else:
        found = random.choice(list(re.finditer(r"%?\w+|\S", text)))
        alike = re.findall(r"%\w+" if found[0][0] == "%" else r"(?<![%\w])\w+", others) or ["%"]
        new = random.choice([*random.choices(alike, k=6), "", f"{found[0]} {found[0]}"])
    return text[: found.start()] + new + text[found.end() :]


def test_graph_text(tmp_path):
    text = (ROOT / "ir/tests/every_op.txt").read_text(encoding="utf-8")
    lines = [line for line in text.splitlines() if not line.startswith("output")]

    def damage(random):
        kept = lines[: random.randint(2, len(lines))]
        result = kept[-1].split()[0]
        at = random.choice([-1, -1, random.randrange(len(kept))])
        kept[at] = reworded(kept[at], random, text)
        return "\n".join([*kept, f'output "y" = {result}']).encode()

    stages = [("h100", "glsl"), ("vulkan-min", "plan"), ("avx2", "clif")]
    commands = [["lower", "--target", target, "--stage", stage] for target, stage in stages]
    search(tmp_path / "graph.txt", damage, *commands)


def test_gguf(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 32}
    sizes |= {"feed_forward_length": 32, "attention.head_count": 2, "rope.dimension_count": 16}
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", "▁", "H", "i", "Hi", "<0x0A>"])
    writer.add_token_scores([0.0] * 8)
    writer.add_token_types([2, 3, 3, 1, 1, 1, 1, 6])
    writer.add_bos_token_id(1)
    writer.add_chat_template("{% for m in messages %}{{ m.content }}{% endfor %}")
    matrices = [f"attn_{name}" for name in ("q", "k", "v", "output")]
    matrices += [f"ffn_{name}" for name in ("gate", "up", "down")]
    shapes = {f"blk.0.{name}": (32, 32) for name in matrices} | {"token_embd": (8, 32)}
    shapes |= dict.fromkeys(["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"], (32,))
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.full(shape, 0.1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    sound = (tmp_path / "model.gguf").read_bytes()
    header = sound[: gguf.GGUFReader(tmp_path / "model.gguf").data_offset]
    # Counts, lengths, types and offsets are all small numbers, or the zeros above them.
    fields = [found.start() for found in re.finditer(rb"..\0\0", header, re.S)]
    fields += [found.start() for found in re.finditer(rb"[^\0]\0\0\0", header)]

    def damage(random):
        data = bytearray(sound)
        at, width = random.choice(fields), random.choice([4, 4, 8])
        if random.random() < 0.2:
            at, width = random.randrange(len(header)), 1
        data[at : at + width] = random.choice(NUMBERS).to_bytes(8, "little")[:width]
        return data

    search(tmp_path / "damaged.gguf", damage, RUN)


def test_kiln_file(tmp_path):
    """Its checksum is made right. Its programs are of another build, since those are trusted."""
    sound = (ROOT / "tests/data/version-1.kiln").read_bytes()
    index_end = 24 + struct.unpack_from("<I", sound, 12)[0]

    def damage(random):
        index, data = json.loads(sound[24:index_end]), sound[index_end + -index_end % 4096 : -4]
        part = random.choice(["index", "graph", "text"])
        if part != "index":
            text = data[index[part]["start"] : index[part]["end"]].decode()
            text = reworded(text, random, text).encode()
            index[part] = {"start": len(data), "end": len(data) + len(text)}
            data += text
        index = json.dumps(index | {"build": "another"})
        index = (reworded(index, random, index) if part == "index" else index).encode()
        body = index + bytes(-(24 + len(index)) % 4096) + data
        file = sound[:12] + struct.pack("<IQ", len(index), 24 + len(body) + 4) + body
        return file + struct.pack("<I", zlib.crc32(file))

    search(tmp_path / "damaged.kiln", damage, RUN)


@pytest.mark.parametrize(
    "line",
    [
        "%y = constant values=" + "[" * 100_000,
        "%y = iota : i32[" + "1, " * 100_000 + "1]",
        "%y = add" + " %x" * 100_000,
        "%y = repeat %x axis=0 times=4294967296",
    ],
    ids=["nesting", "rank", "operands", "elements"],
)
def test_a_graph_beyond_the_limits_is_refused(tmp_path, line):
    (tmp_path / "graph.txt").write_text(f'%x = iota : i32[2]\n{line}\noutput "y" = %y')
    assert verdict(tmp_path / "graph.txt", ["lower", "--target=avx2"]) is False
