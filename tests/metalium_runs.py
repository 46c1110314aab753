"""Builds an emitted project and runs it: on the host-side model, or with the real TT-Metalium."""

import os
import subprocess
from pathlib import Path

import torch

import smalti

MODEL = Path(__file__).parent / "mesh" / "metalium_model"
#: Headers whose contents the model has in others.
EMPTY_HEADERS = [
    *(
        f"api/compute/{name}.h"
        for name in ("eltwise_binary", "matmul", "reduce", "tile_move_copy", "transpose")
    ),
    *(f"tt-metalium/{name}.hpp" for name in ("allocator", "device", "host_api")),
]


def check(*command: object) -> str:
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def build_on_model(plan: smalti.mesh.Plan, folder: Path) -> Path:
    """The project's files are compiled as they are, each kernel in a namespace of its own."""
    plan.emit(folder)
    for header in EMPTY_HEADERS:
        (folder / "empty" / header).parent.mkdir(parents=True, exist_ok=True)
        (folder / "empty" / header).write_text("")
    lines = ['#include "kernels/units.h"', '#include "kernels/transfers.h"']
    for path in sorted(folder.glob("kernels/*.cpp")):
        lines += [f"namespace {path.stem} {{", f'#include "kernels/{path.name}"']
        lines += [f'const auto known = model::kernels["{path.name}"] = kernel_main;', "}"]
    # The host and the kernels are separate programs on a chip, and share some names.
    lines += ["#define smalti smalti_host", '#include "main.cpp"']
    (folder / "all.cpp").write_text("\n".join(lines) + "\n")
    chip = "WORMHOLE_B0" if plan.machine.architecture == "wormhole_b0" else "BLACKHOLE"
    options = [
        "-std=c++20",
        f"-DMODEL_ARCH={chip}",
        '-DSMALTI_KERNELS=""',
        "-I",
        MODEL,
        "-I",
        folder / "empty",
    ]
    check(os.environ.get("CXX", "c++"), *options, folder / "all.cpp", "-o", folder / "run")
    return folder / "run"


def build_with_metalium(plan: smalti.mesh.Plan, folder: Path, prefix: str) -> Path:
    plan.emit(folder)
    check("cmake", "-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    check("cmake", "--build", folder / "build")
    return folder / "build" / "run"


def run(program: Path, func: smalti.language.PrimFunc, values: list) -> tuple[torch.Tensor, str]:
    """Gives the last tensor, and what the program printed."""
    scalars = []
    for parameter, value in zip(func.params, values, strict=True):
        if isinstance(value, torch.Tensor):
            last, path = value, program.with_name(f"{parameter.name}.bin")
            path.write_bytes(value.view(torch.uint8).numpy().tobytes())
        else:
            scalars.append(f"{parameter.name}={value}")
    printed = check(program, program.parent, *scalars)
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=last.dtype).view(
        last.shape
    ), printed
