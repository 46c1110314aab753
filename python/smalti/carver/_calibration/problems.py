"""The problems that a calibration times: one set to fit the model to, and one that is held out."""

import dataclasses
import functools
from typing import Any

import smalti.language as T
from smalti import _core, carver
from smalti._frameworks import require
from smalti._kernel import Kernel, compile
from smalti._plans import fields_of
from smalti.carver._calibration.low_bit import low_bit_matmul
from smalti.carver._calibration.timing import Contest, Supply, in_parallel
from smalti.carver.template import _Scheduled

Config = dict[str, int]
#: A configuration is timed as it is written, in clusters of its `x` by `y` blocks.
_AS_WRITTEN = {"split": 1, "realign": False, "shift": False}


@dataclasses.dataclass(frozen=True)
class Problem:
    device: str
    kind: str
    dtype: str
    sizes: tuple[Any, ...]

    @property
    def name(self) -> str:
        return f"{self.kind} {self.dtype} {' '.join(map(str, self.sizes))}"

    @functools.cached_property
    def template(self) -> carver.BaseTemplate:
        types: dict[str, Any] = {
            "in_dtype": self.dtype,
            "out_dtype": self.dtype,
            "accum_dtype": "float32",
        }
        if self.kind == "gemm":
            m, n, k, order = self.sizes
            return carver.MatmulTemplate(m, n, k, trans_B=order == "NT", **types)
        if self.kind == "gemv":
            n, k, order = self.sizes
            return carver.GEMVTemplate(n, k, trans_B=order == "NT", **types)
        if self.kind == "attention":
            batch, heads, length, size, mask = self.sizes
            return carver.FlashAttentionTemplate(
                batch, heads, size, length, length, mask == "causal", **types
            )
        if self.kind == "convolution":
            batch, side, channels, filters, window, stride = self.sizes
            image = batch, channels, side, side
            return carver.ConvTemplate(*image, filters, window, stride, 1, window // 2, **types)
        return carver.GeneralReductionTemplate(self.sizes[0], self.sizes[1:], self.dtype)

    def hints(self, arch: carver.TileDevice, topk: int | None = None) -> list[carver.Hint]:
        if self.kind != "low-bit":
            return self.template.with_arch(arch).recommend_hints(topk)
        on_gpu, is_short = self.device == "cuda", self.sizes[0] <= 32
        grid = {
            "block_M": [8, 16, 32]
            if on_gpu and is_short
            else [16, 32]
            if is_short
            else [32, 64, 128],
            "block_N": [64, 128] if on_gpu else [16, 32, 64, 96, 128, 256],
            "block_K": [64, 128, 256]
            if on_gpu
            else [64, 128, 256, 512, 1024][: 5 if is_short else 3],
            "stages": [2, 3, 4] if on_gpu else [0, 2],
            "threads": [128, 256] if on_gpu else [1],
        }
        return carver.rank(self._factory, grid, arch=arch, topk=topk)

    def options(self) -> _core.Options:
        options = _core.Options()
        options.approximate_functions = self.kind == "attention"
        return options

    def dynamic_sizes(self, config: Config) -> dict[str, int]:
        return {}

    def tolerance(self) -> float:
        """Of the largest result."""
        return 1e-4 if self.dtype == "float32" else 2e-2

    @staticmethod
    def _some(ranked: list[Config], count: int | None) -> list[Config]:
        """If there are more than `count`, the best few and a spread of others."""
        if count is None or len(ranked) <= count:
            return ranked
        best, others = ranked[: count // 2], ranked[count // 2 :]
        return (best + others[:: len(others) // (count - len(best))])[:count]

    def configs(self, arch: carver.TileDevice, count: int | None) -> list[Config]:
        """Some of the hints."""
        configs = self._some([hint.config for hint in self.hints(arch)], count)
        if self.device == "cpu":
            return configs
        model = _core.Model(arch.machine, self.options())

        def with_cluster(config: Config) -> Config:
            plans = model.confirm(self.program(arch, config)._function, {})[1]
            x, y = fields_of(plans[0])["cluster"]
            return {**config, "x": x, "y": y}

        return list(map(with_cluster, configs))

    def program(self, arch: carver.TileDevice, config: Config) -> T.PrimFunc:
        own = {name: value for name, value in config.items() if name not in ("x", "y")}
        if self.kind == "low-bit":
            program = self._factory(**own)
        else:
            stated: Any = self.template.equivalent_function()
            program = _Scheduled(stated, arch).program(_core.Config(*own.values()))
        cluster = (config["x"], config["y"]) if "x" in config else None
        later = [_AS_WRITTEN] * (program._function.kernel_count - 1)
        first = {**_AS_WRITTEN, "cluster": cluster}
        if self.kind == "gemm" and self.device == "cuda":
            first["split"] = config["split"]  # There the plan splits, and elsewhere the program.
        return program._pinned([first, *later])

    def _factory(
        self, block_M: int, block_N: int, block_K: int, stages: int, threads: int
    ) -> T.PrimFunc:
        tiles = block_M, block_N, block_K, stages, threads
        m, n, k = self.sizes
        return low_bit_matmul(m, n, k, self.dtype, *tiles)

    def contest(self, arch: carver.TileDevice, configs: list[Config], supply: Supply) -> Contest:
        """Compiles each configuration."""

        def as_priced(config: Config) -> Kernel:
            program, own = self.program(arch, config), config.get("stages", 0)
            kernel = compile(program, target=self.device)
            if not 0 < own < kernel.plan.get("stages", 0):
                return kernel
            plans = [{"stages": own}, *({} for _ in kernel.plans[1:])]
            return compile(program, target=self.device, plan=plans)

        kernels = in_parallel(as_priced, configs)
        arguments = supply.sets(self.inputs(kernels[0].prim_func))
        given = arguments()
        return Contest(kernels, arguments, given, self.reference(*given))

    def inputs(self, program: T.PrimFunc) -> list[tuple[str, list[int], list[int]]]:
        """The type, shape and strides of each."""
        given = [each for i, each in enumerate(program.params) if i not in program._outputs]
        return [(str(p.dtype), [*map(int, p.shape)], [*map(int, p.strides)]) for p in given]

    def reference(self, *inputs: Any) -> Any:
        torch = require("torch", "calibrating")
        first, *others = (each.float() if each.is_floating_point() else each for each in inputs)
        if self.kind in ("gemm", "gemv"):
            return first @ (others[0].T if self.sizes[-1] == "NT" else others[0])
        if self.kind == "attention":
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(first, *others, is_causal=self.sizes[-1] == "causal")
        if self.kind == "convolution":
            window, stride = self.sizes[-2:]
            image = torch.nn.functional.pad(first, (0, 0, *[window // 2] * 4))
            patches = image.unfold(1, window, stride).unfold(2, window, stride)
            return torch.einsum("nhwcij,ijcf->nhwf", patches, others[0])
        if self.kind == "reduction":
            return first.sum([axis for axis, letter in enumerate(self.sizes[0]) if letter == "R"])
        halves, scales = others[0].unflatten(1, (-1, 32)), others[1]
        codes = torch.cat([halves & 15, halves >> 4], -1).float()
        return first @ ((codes - 8) * scales[..., None]).flatten(1).T


# For each device and kind: the type and sizes of those to fit to, then of those held out.
# attention: batch, heads, length, size.
# convolution: batch, side, channels, filters, window, stride.
_SHAPES: dict[str, dict[str, tuple[list[Any], list[Any]]]] = {
    "cuda": {
        "gemm": (
            [
                ("bfloat16", 4096, 4096, 4096, "NT"),
                ("float16", 128, 4096, 8192, "NT"),
                ("float16", 1024, 1536, 1024, "NN"),
            ],
            [
                ("float16", 3000, 5000, 2000, "NT"),
                ("float16", 512, 6144, 4096, "NT"),
                ("float16", 2048, 2048, 2048, "NT"),
            ],
        ),
        "gemv": (
            [("float16", 4096, 4096, "NT"), ("float16", 14336, 4096, "NN")],
            [("float16", 11008, 5120, "NT"), ("bfloat16", 3072, 8192, "NN")],
        ),
        "attention": (
            [("bfloat16", 4, 16, 2048, 128, "full"), ("float16", 2, 32, 2048, 64, "causal")],
            [("float16", 2, 24, 3072, 128, "causal"), ("bfloat16", 8, 12, 1024, 64, "full")],
        ),
        "convolution": (
            [("float16", 32, 28, 128, 256, 3, 1), ("float16", 32, 28, 256, 512, 3, 2)],
            [("float16", 16, 56, 128, 256, 3, 1), ("bfloat16", 64, 14, 512, 384, 1, 1)],
        ),
        "reduction": (
            [("float16", "SR", 4096, 8192), ("float32", "RS", 8192, 2048)],
            [("float32", "SSR", 24, 128, 6144), ("float16", "SRS", 16, 2048, 1536)],
        ),
        "low-bit": (
            [("float16", 32, 8192, 4096), ("float16", 256, 4096, 4096)],
            [("float16", 32, 14336, 5120), ("float16", 512, 5120, 2048)],
        ),
    },
    "cpu": {
        "gemm": (
            [
                ("float32", 768, 768, 768, "NN"),
                ("bfloat16", 1024, 1024, 1024, "NN"),
                ("float32", 128, 2048, 1024, "NT"),
            ],
            [
                ("float32", 1000, 600, 800, "NN"),
                ("bfloat16", 512, 1536, 2048, "NT"),
                ("float32", 512, 1024, 512, "NT"),
            ],
        ),
        "gemv": (
            [("float32", 2048, 2048, "NT"), ("float32", 4096, 1024, "NN")],
            [("float32", 3072, 2560, "NT"), ("float32", 5120, 1536, "NN")],
        ),
        "attention": (
            [("float32", 1, 8, 512, 64, "full"), ("float32", 1, 4, 1024, 64, "causal")],
            [("float32", 1, 6, 640, 128, "causal"), ("float32", 2, 3, 768, 64, "full")],
        ),
        "convolution": (
            [("float32", 2, 28, 128, 256, 3, 1), ("float32", 4, 28, 256, 128, 3, 2)],
            [("float32", 1, 40, 192, 192, 3, 1), ("float32", 8, 14, 512, 384, 1, 1)],
        ),
        "reduction": (
            [("float32", "SR", 2048, 2048), ("float32", "RS", 1024, 4096)],
            [("float32", "SSR", 24, 64, 3072), ("float32", "SRS", 6, 384, 3072)],
        ),
        "low-bit": (
            [("float32", 32, 2048, 2048), ("float32", 128, 1024, 2048)],
            [("float32", 32, 3072, 1024), ("float32", 256, 1536, 1024)],
        ),
    },
}


def problems(device: str, is_held_out: bool) -> list[Problem]:
    """The first of every kind come first, so that a sweep that is cut short has them all."""
    shapes = {kind: parts[is_held_out] for kind, parts in _SHAPES[device].items()}
    return [
        Problem(device, kind, each[turn][0], each[turn][1:])
        for turn in range(3)
        for kind, each in shapes.items()
        if turn < len(each)
    ]
