"""Keeping the best ensemble of a run's candidates in its directory. Only the chief does this."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_snapshot.callbacks import candidates
from keras_snapshot.callbacks.candidates import Candidate, FrozenWeights, Pool, RunningMean
from keras_snapshot.callbacks.monitor import Monitor
from keras_snapshot.callbacks.stored_weights import StoredWeights
from keras_snapshot.compat import evaluation
from keras_snapshot.scoring.held_batches import Batches
from keras_snapshot.scoring.search import Mixture, Score, Search, alone
from keras_snapshot.scoring.signature import Signature
from keras_snapshot.scoring.validation import Outcome, Validation, Weights
from keras_snapshot.store.manifest import Kind, Manifest, Selection
from keras_snapshot.store.model_saver import inspect_changing
from keras_snapshot.store.writer import SnapshotWriter
from keras_snapshot.utils import trials

NEVER_CALLED = "its steps never call the model, so nothing says what its outputs are"

_LATE, _SETTLED = 2 / 3, 0.1  # Shares of the run, and of the training loss.

Place = tuple[int, int, int]  # A step, an epoch and a round.


class Allowance:
    """Time for work that only a reader in mid-run sees: some seconds, and a share of the rest."""

    def __init__(self, seconds: float, share: float) -> None:
        self._seconds, self._share, self._start = seconds, share, time.monotonic()
        self._spent = self.expected = 0.0

    def allows(self, more: float = 0.0) -> bool:
        """Whether there is time for the work, and for `more` seconds."""
        earned = self._share * (time.monotonic() - self._start)
        return self._spent + self.expected + more <= self._seconds + earned

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.expected = time.monotonic() - start
        self._spent += self.expected


class BestEnsemble:
    """The final choice depends on the run alone. The earlier ones depend on how long they take.

    Attributes:
        batches: The validation data, once `fit` has read it.
        start: The first weights, if restarts need them.
    """

    def __init__(
        self,
        model: keras.Model,
        writer: SnapshotWriter,
        manifest: Manifest,
        monitor: Monitor,
        max_members: int,
        keeps_single: bool,
        moved: Sequence[int],
    ) -> None:
        self._model, self._writer, self._manifest = model, writer, manifest
        self._monitor, self._max_members, self._keeps_single = monitor, max_members, keeps_single
        self.frozen = FrozenWeights(model, moved)
        self.variables = [one for one in model.weights if id(one) not in self.frozen.ids]
        self.pool, self._mean = Pool(max_members), RunningMean(self.variables)
        self._mean_of_windows = RunningMean(self.variables)  # Of all in the round under way.
        self.batches: Batches | None = None
        self.uses_fits_data = True
        self.start: Candidate | None = None
        self._validation: Validation | None = None
        self._numbers = itertools.count(manifest.num_cycles + 1)
        self._window_score: Score | None = None
        self._last_score: Score | None = None
        self._training_loss = self._loss_before = math.inf
        self._earlier: Mixture | None = None
        self._listed: list[Candidate] = []
        self._listed_score: Score | None = None
        self._own_number: int | None = None  # Of the model's weights, once `fit` has ended.
        self._considered = 0  # The newest candidate at the last choice.
        self._saving, self._choosing = Allowance(1.0, 0.01), Allowance(0.5, 0.01)

    def load(self) -> None:
        """Take up what the directory holds."""
        self.frozen.moved()  # Which notes the values that they have now.
        stored = StoredWeights(self._model, self._writer.directory, self.frozen.ids)
        # Only weights that train are penalized, so a member is saved again as it is now scored.
        is_stale = any(one.regularizer for one in self._model.weights)
        for snapshot in self._manifest.snapshots:
            place = snapshot.step, snapshot.epoch or 0, snapshot.round
            weights, kind = stored.of(snapshot), snapshot.kind or "epoch"
            saved = None if is_stale else snapshot
            self._listed.append(Candidate(snapshot.cycle, kind, weights, *place, snapshot=saved))
        self.start = next((one for one in self._listed if one.kind == "start"), None)
        self.pool.loaded = [one for one in self._listed if one is not self.start]
        shares = {one.cycle: one.weight for one in self._manifest.snapshots if one.weight}
        if shares and (earlier := self._manifest.selection):
            self._earlier = Mixture(Mixture.of(shares).shares, tuple(earlier.temperatures.items()))

    def keep_start(self, weights: Weights | None) -> None:
        """Put the first weights in the directory. A model that `fit` built has had one step."""
        if self.start is None:
            self.start = self._new("start", weights or candidates.read(self.variables), (0, 0, 0))
            self._write(self._earlier or Mixture(()), self._selection)

    def end_round(self) -> None:
        self._mean, self._window_score = RunningMean(self.variables), None
        self._mean_of_windows = RunningMean(self.variables)
        self.pool.end_round()

    def sample(self) -> None:
        self._mean.add(candidates.view(self.variables))

    def add_cycle_end(self, place: Place) -> None:
        self.pool.add_other(self._new("cycle", candidates.read(self.variables), place))

    def close_window(self, place: Place, weights: Weights | None = None) -> None:
        self._mean.add(weights or candidates.view(self.variables))
        window = self._new("mean", self._mean.take(), place)
        window.score, self._window_score = self._window_score, None
        window.loss_before, self._loss_before = self._loss_before, self._training_loss
        if _is_finite(window):
            self._mean_of_windows.add(window.weights)
        self.pool.add_window(window)

    def after_epoch(
        self, place: Place, loss: float, logs: dict[str, Any] | None, closes_window: bool
    ) -> None:
        """`loss` is that of training. `logs` are of validation, or `None` to validate here."""
        weights = None
        if logs is None:
            weights = own = candidates.read(self.variables)
            logs = self._isolated(lambda one: one.score([(one.predict(own), 1.0)], {}))
        if logs and self._monitor.settle(self._model, logs, self._probe):
            score = self._last_score = self._monitor.score(logs)
            self._window_score = min(score, self._window_score or score)
            for unscored in (one for one in self.pool.others if one.score is None):
                unscored.score = score
            if score < (self.pool.best.rank if self.pool.best else (math.inf, math.inf)):
                weights = weights or candidates.read(self.variables)
                self.pool.best = self._new("epoch", weights, place)
                self.pool.best.score = self.pool.best.measured = score
        self._training_loss = loss
        if closes_window:
            self.close_window(place, weights)

    def validate_present_weights(self, place: Place) -> None:
        """In place of the end of an epoch, for a `fit` that has had none."""
        self.uses_fits_data = False
        self._tried(lambda: self.after_epoch(place, math.inf, None, closes_window=False))

    def score_of_window(self) -> Score | None:
        """Run the newest window now, to tell whether its round still gains."""
        window = self.pool.windows[-1]
        window.score = (
            self._tried(lambda: self._search(may_be_rough=True).score(self._run(window)))
            or window.score
        )
        return window.score

    def expect(self, seconds: float) -> None:
        """Say how long a pass over the validation data takes."""
        self._choosing.expected = self._choosing.expected or 2 * seconds

    def update(self, place: Place) -> None:
        """As time allows, bring the directory up to date."""
        best, newest = self.pool.best, max((one.number for one in self.pool), default=0)
        has_time = self._choosing.allows(self._saving.expected)  # A choice ends in a save or more.
        if best and self.pool.windows[1:] and newest > self._considered and has_time:
            self._considered = newest
            self._tried(lambda: self._choose_for_now(best))
        if self._saving.allows():
            self.list_best_epoch()
            if self._selection.score is None:
                latest = self._new("epoch", candidates.read(self.variables), place)
                with self._saving.spending():
                    if _is_finite(latest):
                        self._list(alone(latest.number), None, None, [latest])

    def list_best_epoch(self) -> None:
        """Put it in the place of an ensemble that it beats. That takes no pass over the data."""
        if (best := self.pool.best) and best.rank < self._score_to_beat():
            with self._saving.spending():
                self._list(alone(best.number), best.score, best.score)

    def best_single(self, place: Place) -> Weights:
        """The best weights of one network that the run has had, the present ones among them."""
        self._tried(lambda: self._extrapolate(place))
        singles = [*filter(self._fits_model, self.pool), last := self._own(place)]
        if self._tried(lambda: list(map(self._run, singles))):
            search = self._search([last])
            return min(singles, key=lambda one: search.check(alone(one.number))).weights
        return (self.pool.best or last).weights

    def finish(self, place: Place, num_windows: int) -> None:
        """Make the final choice, for which at most `num_windows` windows are run."""
        own = self._own(place)
        self._own_number = own.number
        if best := self.pool.best:
            if not self._keeps_single:  # Restarts have run them all already.
                self.pool.thin(num_windows)
                self._tried(lambda: self._extrapolate(place))
            is_chosen = self._tried(lambda: self._choose(list(self.pool), own, is_final=True))
            if not is_chosen and best.rank <= self._score_to_beat():
                own_score = best.score if own is best else self._last_score
                self._list(alone(best.number), best.score, own_score)
        elif self._selection.score is None:
            if _is_finite(own):
                self._choose_cautiously(own)
        elif self._last_score or not _is_finite(own):  # An earlier fit's choice stands.
            selection = dataclasses.replace(self._selection, model_score=None, model_cycle=None)
            self._writer.list_only(self._manifest.snapshots, selection)

    @property
    def _selection(self) -> Selection:
        return self._manifest.selection or Selection()

    def _fits_model(self, candidate: Candidate) -> bool:
        """Whether it has the model's frozen weights."""
        return len(candidate.weights) == len(self.variables)

    def _new(self, kind: Kind, weights: Weights, place: Place) -> Candidate:
        return Candidate(next(self._numbers), kind, weights, *place)

    def _own(self, place: Place) -> Candidate:
        """The model's present weights, which may be those of a candidate."""
        weights = candidates.read(self.variables)
        for one in filter(self._fits_model, self.pool):
            if all(np.array_equal(one.weights[key], value) for key, value in weights.items()):
                return one
        return self._new("last", weights, place)

    def _score_to_beat(self) -> Score:
        """That of what the directory holds, which may be of an earlier `fit`."""
        found = self._selection
        if found.score is None or found.monitor != self._monitor.name:
            return math.inf, math.inf
        return self._listed_score or (self._monitor.sign * found.score, -math.inf)

    def _choose_for_now(self, best: Candidate) -> bool:
        if self._validation is None:  # It has to be compiled at some time.
            self._search(may_be_rough=True).score(self._run(best))
        for one in self.pool:
            if one.outcome is None and (
                one is best or one in self.pool.loaded or self._choosing.allows()
            ):
                with self._choosing.spending():
                    self._run(one)
        with self._choosing.spending():
            return self._choose([one for one in self.pool if one.outcome], best, is_final=False)

    def _choose(self, pool: list[Candidate], own: Candidate, is_final: bool) -> bool:
        assert self.pool.best is not None
        pool = list(dict.fromkeys([*pool, own]))
        list(map(self._run, pool))
        search = self._search(pool, may_be_rough=not is_final)
        finite = [one for one in pool if math.isfinite(search.score(alone(one.number))[1])]
        if self._max_members == 1 and is_final and finite[1:]:
            finite.append(self._mean_across(finite, search))
            search = self._search(pool := [*pool, finite[-1]])
        means = [one for one in finite if one.kind == "mean" and one.round == own.round]
        near = min(means[::-1], key=lambda one: abs(one.step - own.step), default=own)
        numbers = [one.number for one in finite]
        roles = own.number, near.number, self.pool.best.number
        mixture = search.choose(numbers, *roles, self._max_members)
        if earlier := self._earlier:
            fits = len(earlier.shares) <= self._max_members
            rivals = [earlier] if fits else [alone(number) for number, _ in earlier.shares]
            mixture = min([mixture, *rivals], key=search.check)
        single = min(finite, key=lambda one: search.score(alone(one.number)))
        spare = [single] if self._keeps_single and not is_final else []
        self._list(mixture, search.check(mixture), search.check(alone(own.number)), pool, spare)
        return True

    def _extrapolate(self, place: Place) -> None:
        """A mean lags behind training that still gains, and this makes up for it."""
        if self._mean_of_windows.total <= 1:
            return
        search = self._search(may_be_rough=True)
        if search.is_trusted:
            leader = min(self.pool.windows, key=lambda one: search.score(self._run(one)))
            behind = self._mean_of_windows.take()
            weights = candidates.extrapolated(self.variables, behind, leader.weights)
            self.pool.extrapolated = self._new("extrapolated", weights, place)

    def _mean_across(self, pool: list[Candidate], search: Search) -> Candidate:
        """One network with the mean weights of the best ensemble within the best round."""
        leader = min(pool, key=lambda one: search.score(alone(one.number)))
        own = {
            one.number: one for one in pool if one.round == leader.round and self._fits_model(one)
        }
        mean, shares = (
            RunningMean(self.variables),
            search.greedy(list(own), len(own)).shares if own else (),
        )
        if not shares[1:]:
            return leader
        for number, share in shares:
            mean.add(own[number].weights, share)
        across = self._new("mean", mean.take(), (own[number].step, own[number].epoch, leader.round))
        self._run(across)
        return across

    def _choose_cautiously(self, own: Candidate) -> None:
        """With nothing to judge by, add only late windows in which the loss had all but settled."""
        limit = self._training_loss + _SETTLED * abs(self._training_loss)
        late = [one for one in self.pool.windows[::-1] if one.step >= _LATE * own.step]
        windows = [one for one in late if one.loss_before <= limit < math.inf and _is_finite(one)]
        amounts = {one.number: 1.0 for one in windows[: self._max_members - 1]}
        amounts[own.number] = max(len(amounts) / 2, 1)
        self._list(Mixture.of(amounts), None, None, [own])

    def _list(
        self,
        mixture: Mixture,
        score: Score | None,
        model_score: Score | None,
        more: Sequence[Candidate] = (),
        spare: Sequence[Candidate] = (),
    ) -> None:
        values = self._monitor.value(score), self._monitor.value(model_score)
        name = self._monitor.name if score else None
        selection = Selection(name, *values, dict(mixture.temperatures), self._own_number)
        self._write(mixture, selection, more, spare)
        self._listed_score = score

    def _write(
        self,
        mixture: Mixture,
        selection: Selection,
        more: Sequence[Candidate] = (),
        spare: Sequence[Candidate] = (),
    ) -> None:
        """Make the directory hold this mixture of the pool and `more`, and the `spare` ones."""
        known, shares = {one.number: one for one in [*self.pool, *more]}, dict(mixture.shares)
        wanted = {*map(known.__getitem__, shares), *spare, *filter(None, [self.start])}
        listed, snapshots = sorted(wanted, key=lambda one: one.number), []
        for one in listed:
            if one.snapshot is None:
                with self._holding(one.weights):
                    found = inspect_changing(self._model).fingerprint
                    one.snapshot = self._writer.write_file(
                        self._model, one.number, one.step, one.epoch, found
                    )
            facts = {"kind": one.kind, "round": one.round, "weight": shares.get(one.number, 0.0)}
            value = self._monitor.value(one.measured)
            metrics = {} if value is None else {f"val_{self._monitor.name}": value}
            snapshots.append(dataclasses.replace(one.snapshot, metrics=metrics, **facts))
        self._writer.list_only(snapshots, selection)
        for dropped in set(self._listed) - wanted:
            dropped.snapshot = None
        self._listed = listed

    def _search(self, more: Sequence[Candidate] = (), may_be_rough: bool = False) -> Search:
        known = {one.number: one for one in [*self.pool, *more]}

        def score(mixture: Mixture, by_batch: bool = False, is_penalized: bool = True) -> Score:
            members = [(self._outcome(known[number]), share) for number, share in mixture.shares]
            temperatures = dict(mixture.temperatures)
            found = self._monitor.score(
                self._isolated(lambda v: v.score(members, temperatures, by_batch, is_penalized))
            )
            if is_penalized and mixture == alone(mixture.shares[0][0]):
                known[mixture.shares[0][0]].measured = found
            return found

        validation, best = self._isolated(lambda v: v), self.pool.best
        tempered = validation.tempered
        is_exact = (
            may_be_rough
            or not (best and best.outcome)
            or (
                self.uses_fits_data
                and np.allclose(score(alone(best.number)), best.rank, rtol=1e-5, atol=0)
            )
        )
        exact = None if is_exact else functools.partial(score, by_batch=True)
        is_regularized = any(one.regularizer for one in self._model.trainable_weights)
        unpenalized = functools.partial(score, is_penalized=False) if is_regularized else None
        return Search(score, exact, validation.rows, tempered, unpenalized)

    def _outcome(self, candidate: Candidate) -> Outcome:
        if candidate.outcome is None:
            candidate.outcome = self._isolated(lambda v: v.predict(candidate.weights))
        return candidate.outcome

    def _run(self, candidate: Candidate) -> Mixture:
        self._outcome(candidate)
        return alone(candidate.number)

    def _probe(self) -> list[dict[str, float]]:
        return self._isolated(lambda v: v.ideal_and_random(v.predict({})))

    def _isolated[T](self, task: Callable[[Validation], T]) -> T:
        def run() -> T:
            if self._validation is None:
                assert self.batches is not None
                if self._manifest.signature is None:
                    raise ValueError(NEVER_CALLED)
                outputs = Signature.from_json(self._manifest.signature).outputs
                options = self.pool.capacity, self._monitor.name != "loss"
                self._validation = Validation(self._model, self.batches, outputs, *options)
            return task(self._validation)

        return trials.run_isolated(run, self._model)

    def _tried[T](self, task: Callable[[], T]) -> T | None:
        """The result of `task`, unless mixtures cannot be scored, which must not end training."""
        if not self.batches:
            return None
        try:
            return task()
        except OSError:
            raise
        except Exception as error:
            self.batches = None
            warnings.warn(
                "EnsembleCheckpoint cannot score an ensemble of this model on the validation data, "
                f"and keeps the best epoch alone. The cause: {error}",
                stacklevel=2,
            )
            return None

    def _holding(self, weights: Weights) -> contextlib.AbstractContextManager[Any]:
        variables = [one for one in self._model.weights if id(one) in weights]
        return evaluation.holding(variables, [weights[id(one)] for one in variables])


def _is_finite(candidate: Candidate) -> bool:
    """Minus infinity may be a mask."""
    return all((values < np.inf).all() for values in candidate.weights.values())
