"""Fits the estimate to a sweep, and writes its constants into src/ops/hopper_coefficients.h."""

from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.constants import constants_in, rewrite_constants
from benchmarks.hopper.times import Swept

HEADER = Path(__file__).parents[2] / "src/ops/hopper_coefficients.h"
CYCLES_IN_MICROSECOND = 1755
#: The weight of a product's common error, which changes no ranking, beside each tiling's own.
LEVEL = 0.25
#: How strongly a constant that the sweep says little about is held where it is.
INERTIA = 0.1


def fitted(products: list[Swept], start: np.ndarray) -> np.ndarray:
    models = [each.product.model() for each in products]
    # What matters is the order of the tilings that are near the best.
    weights = [np.maximum((each.times.min() / each.times) ** 4, 0.1) for each in products]
    weights = [each / np.linalg.norm(each) for each in weights]

    def residuals(logs: np.ndarray) -> np.ndarray:
        values = (start * np.exp(logs)).tolist()
        parts = [INERTIA * logs]
        for swept, model, weight in zip(products, models, weights, strict=True):
            cycles = model.cycles(swept.tilings, values)
            errors = np.log(cycles / (swept.times * CYCLES_IN_MICROSECOND))
            level = errors @ weight**2
            parts += [weight * (errors - level), [LEVEL * level]]
        return np.concatenate(parts)

    unchanged = np.zeros_like(start)
    found = least_squares(residuals, unchanged, loss="soft_l1", f_scale=0.01, max_nfev=25)
    return start * np.exp(found.x)


def fit(products: list[Swept]) -> None:
    start = np.array([value for _, value in constants_in(HEADER.read_text())])
    rewrite_constants(HEADER, fitted(products, start))
