"""Mean scores on the same samples, and how much of a difference between two is noise."""

import math

import numpy as np

from keras_snapshot.utils.batches import Array

CONFIDENCE = 0.95


class PairedMeans:
    """Running sums for several models. A sample is one observation, however many places it has.

    With a sample's weighted difference `d` and weight `w`, the gain is `g = sum(d) / sum(w)` and
    its variance is `n / (n - 1) * sum((d - g * w) ** 2) / sum(w) ** 2`. For equal weights that
    makes the interval of the paired t-test.
    """

    def __init__(self) -> None:
        self._count, self.weight = 0, 0.0
        self._sums = self._products = np.zeros(())

    def add(self, scores: Array, weights: Array) -> None:
        """`scores` are `(models, samples)`, and already multiplied by the `weights`."""
        self._count += int(np.count_nonzero(weights))
        self.weight += float(weights.sum())
        # From the last model's, so that the squares of small differences keep their digits.
        rows = np.vstack([scores - scores[-1], weights])
        self._sums, self._products = self._sums + scores.sum(axis=1), self._products + rows @ rows.T

    @property
    def means(self) -> Array:
        return self._sums / self.weight

    def margin(self, one: int, other: int) -> float | None:
        """Half the width of the interval for the difference between two models' means."""
        from scipy import special

        if (count := self._count) < 2:
            return None
        gain = (self._sums[one] - self._sums[other]) / self.weight
        rows, factors = (
            [one % len(self._sums), other % len(self._sums), -1],
            np.array([1, -1, -gain]),
        )
        scatter = max(0.0, factors @ self._products[np.ix_(rows, rows)] @ factors)
        deviation = math.sqrt(scatter * count / (count - 1)) / self.weight
        return deviation * float(special.stdtrit(count - 1, (1 + CONFIDENCE) / 2))

    def gain(self, over: int) -> dict[str, float | None]:
        """How far the last model's mean lies under that of the model `over`."""
        value, margin = float(self.means[over] - self.means[-1]), self.margin(over, -1)
        if margin is None:
            return {"value": value, "low": None, "high": None}
        return {"value": value, "low": value - margin, "high": value + margin}


def wilson(shares: Array, counts: Array) -> tuple[Array, Array]:
    """The ends of Wilson's interval for each share, of so many samples."""
    from scipy import special

    z = special.ndtri((1 + CONFIDENCE) / 2)
    centre = shares + z**2 / (2 * counts)
    margin = z * np.sqrt((shares * (1 - shares)).clip(0) / counts + z**2 / (4 * counts**2))
    return (centre - margin) / (1 + z**2 / counts), (centre + margin) / (1 + z**2 / counts)
