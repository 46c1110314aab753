"""Machine files that restrict the CPU back end to some of its instructions."""

import platform
import tempfile
from pathlib import Path

import smalti

#: For each path: its features, and the flags of /proc/cpuinfo that running it takes.
PATHS = {
    "portable": ([], []),
    "avx2": (["avx2"], ["avx2", "fma", "f16c"]),
    "avx_vnni": (["avx2", "avx_vnni"], ["avx_vnni"]),
    "avx512": (["avx2", "avx512"], ["avx512vl", "avx512bw", "avx512dq"]),
    "avx512_dot": (
        ["avx2", "avx512", "avx512_vnni", "avx512_bf16", "fast_bf16_dot"],
        ["avx512_vnni", "avx512_bf16"],
    ),
    "amx": (["avx2", "avx512", "avx512_bf16", "amx_bf16", "amx_int8"], ["amx_bf16", "amx_int8"]),
}
_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
RUNNABLE = [name for name, (_, flags) in PATHS.items() if _FLAGS.issuperset(flags)]
#: One path for each width of vector.
VECTOR_WIDTHS = [name for name in ("portable", "avx2", "avx512") if name in RUNNABLE]


def machine_with(
    features: list[str],
    architecture: str = platform.machine(),
    units: str = "fma = 2",
    more: str = "",
) -> smalti.Machine:
    text = f"""
        format = 1
        name = "test"
        kind = "cpu"
        architecture = "{architecture}"
        cores = 2
        features = {features}
        units = {{ {units} }}
        [memory]
        l1 = {{ size = "32 KiB", per_core = true }}
        l2 = {{ size = "1 MiB", per_core = true }}
        l3 = {{ size = "8 MiB" }}
        dram = {{ size = "8 GiB" }}
        {more}
    """
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        file.write(text)
        file.flush()
        return smalti.Machine.load(file.name)


def machine(path: str) -> smalti.Machine:
    return machine_with(PATHS[path][0])
