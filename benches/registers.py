#!/usr/bin/env python3
"""Print the instructions, registers and spills of a model's shaders, as a driver compiles them.

    registers.py model.gguf
    registers.py model.gguf --runner 'env LD_PRELOAD=libamdgpu_noop_drm_shim.so' -- --target rdna3

Nothing is run, so under one of Mesa's stand-ins for a kernel driver it needs no GPU. It needs cc,
glslc and Vulkan's headers. What follows `--` goes to `kiln lower`.
"""

import argparse
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

from compare import HERE, run

# What the drivers call them.
COLUMNS = {
    "instructions": "instructions|instruction count",
    "registers": "vgprs|gprs|number of gprs|register count|registers used|max live registers",
    "spills": "spilled vgprs|spills|spills to memory|stp count|local memory size",
}


def shaders(listing: str) -> Iterator[tuple[str, str]]:
    """Each shader of `kiln lower --stage glsl`, after the line that names its kernel."""
    for kernel in re.split(r"(?m)^// (?=.*\n#version)", listing)[1:]:
        name, *bodies = re.split(r"\n(?=#version)", kernel)
        yield from ((name, body) for body in bodies)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("model")
    add("flags", nargs="*")
    add("--runner", type=shlex.split, default=[], help="goes before what calls the driver")
    add("--only", default="", help="a pattern that a kernel's line must hold")
    add("--kiln", default=os.environ.get("KILN", str(HERE.parent / "scripts/kiln")))
    args = parser.parse_intermixed_args()
    listing = run([*args.runner, args.kiln, "lower", args.model, "--stage=glsl", *args.flags])

    with tempfile.TemporaryDirectory() as folder:
        tool, source, binary = (str(Path(folder, name)) for name in ["tool", "a.comp", "a.spv"])
        run(["cc", str(HERE / "registers.c"), "-o", tool, "-lvulkan"])
        print(*COLUMNS, " kernel")
        for name, glsl in dict.fromkeys(shaders(listing)):
            if not re.search(args.only, name):
                continue
            Path(source).write_text(glsl)
            run(["glslc", "--target-env=vulkan1.2", source, "-o", binary])
            [subgroup] = re.findall(r"#define SUBGROUP (\d+)", glsl)
            statistics = run([*args.runner, tool, binary, subgroup])
            for column, names in COLUMNS.items():
                found = re.search(rf"(?im)^(?:{names})=(\d+)", statistics)
                print((found[1] if found else "").rjust(len(column)), end=" ")
            print("", name, flush=True)


if __name__ == "__main__":
    main()
