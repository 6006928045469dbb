"""Choosing members, shares and temperatures by any score, so that little data cannot mislead it.

The greedy choice (Caruana et al., 2004) and the temperatures are trusted by how many samples there
are. The rest of the weight stays with the user's own model and the mean of the weights near it.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

type Score = tuple[float, float]  # Lower is better: what is monitored, and then the loss.

_HALF_TRUSTED_ROWS = 300
_FULL_TRUST = 0.9
_ROWS_FOR_BEST_EPOCH = 100  # With fewer, the best epoch is mostly the luckiest.
_LUCK = (
    0.4  # The share of the loss by which luck can flatter a candidate, where nothing is trusted.
)
_PATIENCE = 3
_LOG_TEMPERATURES = (-1.5, 2.5)


class Mixture(NamedTuple):
    shares: tuple[tuple[int, float], ...]  # Pairs of a candidate's number and its share, in order.
    temperatures: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of(cls, amounts: dict[int, float]) -> "Mixture":
        total = sum(amounts.values())
        return cls(tuple((key, amounts[key] / total) for key in sorted(amounts) if amounts[key]))


@dataclasses.dataclass
class Search:
    """One choice among candidates, which are known by their numbers.

    Attributes:
        score: Of a mixture.
        exact_score: The same as `evaluate` gives it, where `score` is only close.
        rows: The number of samples that they are on.
        tempered: The names of the outputs that have a temperature.
        unpenalized: `score` without the regularizers of weights, if there are any. They favour the
            smallest weights, which are not those that predict best, so this proposes first.
        is_trusted: Whether the samples are enough to choose freely.
    """

    score: Callable[[Mixture], Score]
    exact_score: Callable[[Mixture], Score] | None
    rows: int
    tempered: list[str]
    unpenalized: Callable[[Mixture], Score] | None = None

    def __post_init__(self) -> None:
        self.score = functools.cache(self.score)
        self.check = functools.cache(self.exact_score) if self.exact_score else self.score
        ratio = self.rows / _HALF_TRUSTED_ROWS
        self._trust = 1 - 1 / (1 + max(ratio, ratio**2))
        self.is_trusted = self._trust >= _FULL_TRUST
        self._trust_in_temperature = 1 - 1 / (1 + ratio**2)  # A few easy samples make it tiny.

    def choose(
        self, candidates: Sequence[int], own: int, near: int, best: int, limit: int
    ) -> Mixture:
        """At most `limit` members that score no worse than `own`, the user's model.

        `near` is the window that is nearest to it, and `best` the best epoch.
        """
        monitored, loss = self.check(alone(best))
        slack = 0 if self.rows >= _ROWS_FOR_BEST_EPOCH else _LUCK * abs(monitored)
        bar = min(self.check(alone(own)), (monitored + slack, loss))
        usual = [] if self.is_trusted else [own, near][: 1 if limit in (2, 3) else 2]
        usual = [one for one in dict.fromkeys(usual) if math.isfinite(self.score(alone(one))[1])]
        searches = [dataclasses.replace(self, score=self.unpenalized)] if self.unpenalized else []
        for search in (*searches, self):
            for mixture in search.proposals(candidates, usual, limit):
                if self.check(mixture := self._calibrated(mixture)) <= bar:
                    return mixture
        return min(alone(own), alone(best), key=self.check)

    def greedy(self, candidates: Sequence[int], limit: int, taken: Sequence[int] = ()) -> Mixture:
        """Picks with replacement. Those `taken` count towards `limit`, picked or not."""
        picks: collections.Counter[int] = collections.Counter()
        tried: list[Mixture] = []

        def with_one(more: int) -> Mixture:
            return Mixture.of({**picks, more: picks[more] + 1})

        for _ in range(max(8, 2 * limit)):
            used = {*picks, *taken}
            allowed = sorted(used if len(used) >= limit else candidates, reverse=True)
            pick = min(allowed, key=lambda one: self.score(with_one(one)))  # The newest wins a tie.
            tried.append(with_one(pick))
            picks[pick] += 1
            if min(tried, key=self.score) not in tried[-_PATIENCE:]:
                break
        return min(tried, key=self.score)

    def proposals(self, candidates: Sequence[int], usual: list[int], limit: int) -> list[Mixture]:
        """From the most cautious to the boldest."""
        if limit == 1:
            winner = min(map(alone, sorted(candidates, reverse=True)), key=self.score)
            safe = min(map(alone, usual), key=self.score, default=winner)
            lead = self.score(safe)[1] - self.score(winner)[1]
            is_clear = lead > _LUCK * (1 - self._trust) * abs(self.score(winner)[1])
            return [winner] if is_clear else [safe, winner]
        picked = dict(self.greedy(candidates, limit, usual).shares)
        proposals = []
        for trust in np.linspace(self._trust, 1, 5).tolist() if usual else [1.0]:
            amounts = {one: trust * share for one, share in picked.items()}
            amounts.update({one: amounts.get(one, 0) + (1 - trust) / len(usual) for one in usual})
            proposals.append(Mixture.of(amounts))
        return proposals

    def _calibrated(self, mixture: Mixture) -> Mixture:
        for name in self.tempered:
            mixture = min(mixture, self._tempered(mixture, name), key=self.score)
        return mixture

    def _tempered(self, mixture: Mixture, name: str) -> Mixture:
        from scipy import optimize

        def at(log: float) -> Mixture:
            return Mixture(mixture.shares, (*mixture.temperatures, (name, math.exp(log))))

        with np.errstate(invalid="ignore"):  # A loss that is not finite loses the comparison.
            found = optimize.minimize_scalar(
                lambda log: self.score(at(log))[1],
                bounds=_LOG_TEMPERATURES,
                options={"xatol": 0.01},
            )
        return at(self._trust_in_temperature * float(found.x))


def alone(candidate: int) -> Mixture:
    return Mixture(((candidate, 1.0),))
