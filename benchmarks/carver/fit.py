"""Fits the model's coefficients to a sweep, and writes them into src/cost/coefficients.h."""

import re
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.carver.times import Swept, read
from benchmarks.constants import constants_in, rewrite_constants

HEADER = Path(__file__).parents[2] / "src/cost/coefficients.h"
#: The weight of a problem's common error, which changes no ranking, beside each kernel's own.
LEVEL = 0.35
#: How strongly a coefficient that the sweep says little about is held where it is.
INERTIA = 0.08


def limits_of(name: str, on_gpu: bool) -> tuple[float, float]:
    if name.endswith("_power"):
        return 1, 12
    if name.endswith("_slowdown"):
        return 1, 3
    if name == "wave_blur" and not on_gpu:
        return 1e-3, 0.7  # A shared host's uneven cores would teach it that waves do not matter.
    shares = "_share", "_overlap", "_blur", "_left"
    return (1e-3, 1) if name.endswith(shares) else (1e-3, 1e6)


def fit_device(
    problems: list[Swept], start: np.ndarray, chosen: slice, names: list[str]
) -> np.ndarray:
    counted = [(each.model(), each.workloads()) for each in problems]
    # What matters is the order of the kernels that are near the best.
    weights = [np.maximum((each.times.min() / each.times) ** 2, 0.15) for each in problems]
    weights = [each / np.linalg.norm(each) for each in weights]
    low, high = np.log([limits_of(name, chosen.start is None) for name in names[chosen]]).T
    origin = np.clip(np.log(start[chosen]), low + 1e-6, high - 1e-6)

    def residuals(logs: np.ndarray) -> np.ndarray:
        values = start.copy()
        values[chosen] = np.exp(logs)
        parts = [INERTIA * (logs - origin) / len(logs) ** 0.5]
        for swept, (model, workloads), weight in zip(problems, counted, weights, strict=True):
            predict = model.with_coefficients(values.tolist()).predict
            errors = np.log([predict(each).seconds * 1e6 for each in workloads] / swept.times)
            level = np.average(errors, weights=weight**2)
            parts += [weight * (errors - level), [LEVEL * level]]
        return np.concatenate(parts)

    found = least_squares(
        residuals,
        origin,
        bounds=(low, high),
        loss="soft_l1",
        f_scale=0.01,
        diff_step=1e-3,
        max_nfev=16,
    )
    print(f"{problems[0].problem.device}: the misfit is {found.cost:.4f}")
    return np.exp(found.x)


def fit(path: Path, only: str) -> None:
    text, problems = HEADER.read_text(), read(path)
    names, values = zip(*constants_in(text), strict=True)
    values = np.array(values, float)
    first = len(constants_in(text[: text.index("struct CpuCoefficients")]))
    for device, chosen in {"cuda": slice(first), "cpu": slice(first, None)}.items():
        own = [each for each in problems if each.problem.device == device]
        if own and re.search(only, device):
            values[chosen] = fit_device(own, values, chosen, names)
    rewrite_constants(HEADER, values)
