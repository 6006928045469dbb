"""Several models as one."""

import os
from collections.abc import Sequence
from typing import Any, Self

import keras

from keras_snapshot.ground import arguments, graphs, internals, origins, probabilities
from keras_snapshot.ground.output_kinds import Output, with_kinds_of_loss
from keras_snapshot.ground.signature import Signature
from keras_snapshot.models import checkpoint_files, combining, export, loading, tying
from keras_snapshot.models.beside import Beside
from keras_snapshot.models.member_model import MemberModel
from keras_snapshot.models.members import checked_shares, checked_views
from keras_snapshot.models.rebuilding import ModelSource
from keras_snapshot.models.runner import Runner, checked_execution, lined_up
from keras_snapshot.models.side_by_side import SideBySide
from keras_snapshot.models.uncertainty import WithUncertainty
from keras_snapshot.store.run_directory import RunDirectory


@keras.saving.register_keras_serializable("keras_snapshot")
class SnapshotEnsemble(MemberModel):
    """The mean of several models, as a drop-in for any one of them.

    ```python
    ensemble = ks.SnapshotEnsemble.from_directory("run")
    ensemble.evaluate(x_test, y_test)
    ensemble.export("serving/1")
    ```

    It has its members' inputs, outputs, loss and metrics. Probabilities and other real values are
    averaged. For logits it gives the logits of the mean probability. Integers and strings are put
    to a vote.

    Args:
        members: Models with the same inputs and outputs, oldest first. They are not copied,
            but a frozen layer that is identical to the last member's is held once. If the last
            is compiled, the ensemble takes its loss and metrics.
        member_weights: A number of zero or more for each member. They are scaled to sum to 1.
        views: For each member a layer that it sees the inputs through, or `None`. See `ImageView`.
            For an output with spatial axes, a view needs an `undo(output, inputs)` method.
        output_kinds: `"softmax"`, `"sigmoid"`, `"softmax_logits"`, `"sigmoid_logits"` or
            `"values"`; for several outputs, a list, or a dict by output name. By default an
            output's final activation and the behaviour of its loss decide.
        execution: `"stacked"` runs the members as one vectorised pass, `"sequential"` runs them
            one by one, and `"auto"` picks for the hardware, the model and the batch.

    Attributes:
        members: The models, oldest first.
        member_weights: Their shares, which sum to 1.
        temperature: What `calibrate` fitted, or 1. For several outputs, a dict by name.
    """

    def __init__(
        self,
        members: Sequence[keras.Model],
        *,
        member_weights: Sequence[float] | None = None,
        views: Sequence[keras.Layer | None] | None = None,
        output_kinds: Any = None,
        execution: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            members, member_weights=member_weights, views=views, output_kinds=output_kinds, **kwargs
        )
        self._execution = checked_execution(execution)
        if execution == "stacked" and self.built and not isinstance(members, tying.AsTheyAre):
            self._new_runner().stack_for(execution)  # Raises now if they cannot be.

    @classmethod
    def from_directory(
        cls,
        directory: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        last: int | None = None,
        model: ModelSource | None = None,
        custom_objects: dict[str, Any] | None = None,
        member_weights: Sequence[float] | None = None,
        views: Sequence[keras.Layer | None] | None = None,
        output_kinds: Any = None,
        execution: str = "auto",
        safe_mode: bool = True,
        skip_damaged: bool = False,
    ) -> Self:
        """Load the snapshots of a run, with its loss and metrics.

        Args:
            directory: The directory that `SnapshotCheckpoint` wrote, or a list of them to pool.
            last: How many of each run's newest snapshots to load. Defaults to all.
            model: A model with the run's architecture and vocabularies, which is copied and left
                unchanged, or a function that builds a new one at each call. Needed for a run saved
                as weights alone, and for models that Keras cannot rebuild from a file.
            custom_objects: Custom layers, losses and metrics, by name.
            member_weights: A weight for each snapshot that is loaded, oldest first.
            views: A view for each snapshot that is loaded, oldest first.
            output_kinds: Overrules the kinds that the run recorded.
            execution: How the members are run.
            safe_mode: `False` lets a snapshot run the code of its `Lambda` layers.
            skip_damaged: Whether to leave out, with a warning, a snapshot that is missing or
                damaged, and to do without a manifest that cannot be read.
        """
        checked_execution(execution)
        several = arguments.is_sequence(directory)
        stores = map(
            RunDirectory, arguments.sequence("directory", directory if several else [directory])
        )
        loaders = [loading.Loader(one, last, model, safe_mode, skip_damaged) for one in stores]

        def check_count(count: int) -> None:
            checked_shares(member_weights, count)
            checked_views(views, count)

        with keras.saving.custom_object_scope(custom_objects or {}):
            run = loading.pooled([one.load(None if several else check_count) for one in loaders])
            check_count(len(run.files))
            ensemble = cls(
                tying.AsTheyAre(run.members.values()),
                member_weights=run.of_members(checked_shares(member_weights, len(run.files))),
                views=run.of_members(views),
                output_kinds=output_kinds,
                execution=execution,
            )
            if run.manifest:
                ensemble._restore(run.manifest.signature, run.history())
                ensemble._compile_from_json(run.manifest.objectives, fallback=model)
                if run.manifest.dtype_policy is None and output_kinds is None:
                    ensemble._mend_guessed_kinds()
        return ensemble

    @classmethod
    def from_files(
        cls,
        filepaths: Sequence[str | os.PathLike[str]],
        *,
        model: ModelSource | None = None,
        custom_objects: dict[str, Any] | None = None,
        safe_mode: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load any Keras files, such as those of `ModelCheckpoint`.

        The loss and metrics are those of `model`, or else of the last file.

        Args:
            filepaths: `.keras` or `.weights.h5` files, oldest first.
            model: As for `from_directory`. Needed for files of weights alone.
            custom_objects: Custom layers, losses and metrics, by name.
            safe_mode: `False` lets a file run the code of its `Lambda` layers.
            **kwargs: The constructor's options, such as `member_weights`.
        """
        with keras.saving.custom_object_scope(custom_objects or {}):
            members, found = checkpoint_files.load(filepaths, model, safe_mode)
            ensemble = cls(tying.AsTheyAre(members), **kwargs)
            if found:
                ensemble._compile_from_json(found, fallback=model)
        return ensemble

    @property
    def execution(self) -> str:
        return self._execution

    def call(self, inputs: Any, training: bool = False, mask: Any = None) -> Any:
        return self._combined(inputs, *self._run_members(inputs, training, mask))

    def test_step(self, *args: Any) -> Any:
        # Penalties cannot leave a stacked pass, and "auto" stacks no layer that may have one.
        choice = "auto" if self._execution == "stacked" else self._execution
        with internals.shadowed(self, _execution=choice):
            return super().test_step(*args)

    def predict_members(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
    ) -> Any:
        """Each member's predictions, from one pass over `x`. The arguments are those of `predict`.

        Returns:
            For each output, an array of shape `(members, samples, ...)`.
        """
        options = {"batch_size": batch_size, "verbose": verbose, "steps": steps}
        if not origins.overrides(self, "predict_step"):
            return self._predictor().predict(x, **options)

        def own_steps(inputs: Any) -> list[Any]:
            data = keras.utils.pack_x_y_sample_weight(inputs)
            return [self._prediction_of(index, data) for index in range(len(self.members))]

        return SideBySide(self, own_steps).predict(x, **options)

    def with_uncertainty(self) -> keras.Model:
        """A model that gives the predictions and their uncertainty, from one run of the members.

        It predicts, saves and exports as the ensemble does, and gives a dict. Each prediction is
        under its output's name. Classes add `"entropy"`, `"mutual_information"` and
        `"disagreement"`, and real values add `"spread"`. With several outputs, those keys begin
        with the output's name, as in `"label_entropy"`.
        """
        return WithUncertainty(self)

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: list[Any] | None = None,
        *,
        execution: str | None = None,
        **kwargs: Any,
    ) -> None:
        """As for any model, but with the members' input and output names, for any batch size.

        Args:
            execution: How the export runs the members, if not as the ensemble does. `"auto"` goes
                by this machine, so fix the choice for other hardware.
        """
        known = self._signature_to_export(input_signature)
        served = self._served(checked_execution(execution or self._execution))
        export.write(served, known, filepath, format, verbose, input_signature, kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "execution": self._execution}

    def _mend_guessed_kinds(self) -> None:
        """The first release went by the name of a user's loss, and so missed or misread logits."""
        if (known := self._notes.signature) is None:
            return
        outputs = []
        each = known.losses(self._newest(), self.loss if self.compiled else None)
        for output, losses in zip(known.outputs, each, strict=True):
            own = [loss for loss in losses if not origins.is_stock(loss)]
            if own and output.kind in ("values", "softmax_logits"):
                (found,) = with_kinds_of_loss([Output(output.name, shape=output.shape)], [own])
                output = found if probabilities.is_logits(found) else output
            outputs.append(output)
        self._notes.signature = Signature(known.inputs, outputs)

    def _new_runner(self) -> Runner:
        counted = self._counted()
        return Runner([self.members[i] for i in counted], [self.views[i] for i in counted])

    def _run_members(self, inputs: Any, training: Any, mask: Any) -> tuple[list[Any], list[float]]:
        """The outputs and the shares of the members that count."""
        shares = self._counted_shares()
        if not training:
            return self._runner().results(inputs, mask, self._execution), shares
        results = []
        for member, view in ((self.members[i], self.views[i]) for i in self._counted()):
            options = internals.call_arguments(member, training, mask)
            outputs = member(inputs if view is None else view(inputs), **options)
            results.append(lined_up(outputs, view, inputs))
        return results, shares

    def _combined(self, inputs: Any, results: list[Any], shares: list[float]) -> Any:
        if keras.tree.is_nested(results[-1]):
            for result in results[:-1]:
                keras.tree.assert_same_paths(result, results[-1])
        by_output = zip(*map(keras.tree.flatten, results), strict=True)
        combined = [
            combining.combined(list(values), shares, output, self._temperature_of(output))
            for values, output in zip(by_output, self._outputs_of(inputs, results[-1]), strict=True)
        ]
        return keras.tree.pack_sequence_as(results[-1], combined)

    def _predictor(self) -> SideBySide:
        """What runs every member, also those of weight 0."""
        helpers, choice = self._notes.helpers, self._execution
        if "predictor" not in helpers:
            runner = Runner(self.members, self.views)
            helpers["predictor"] = SideBySide(self, lambda one: runner.results(one, None, choice))
        predictor: SideBySide = helpers["predictor"]
        return predictor

    def _served(self, choice: str) -> keras.Model:
        """The ensemble for an export. If that is stacked, so are its weights, once and for all."""
        runner, shares = self._runner(), self._counted_shares()
        stack = runner.stack_for(choice)
        columns = stack.columns if stack else []
        stacks = [
            keras.Variable(keras.ops.stack([one.value for one in column]), name=column[-1].name)
            for column in columns
        ]
        stacked = {id(weight) for column in columns for weight in column}
        # Whole layers where possible, since a lookup's table is no variable.
        layers = [layer for part in self._parts() for layer in internals.all_layers(part)]
        whole = [layer for layer in layers if stacked.isdisjoint(map(id, layer.variables))]
        rest = [one for part in self._parts() for one in part.variables if id(one) not in stacked]

        def call(inputs: Any) -> Any:
            how, values = "stacked" if stack else "sequential", list(map(graphs.uncast, stacks))
            return self._combined(inputs, runner.results(inputs, None, how, values), shares)

        return Beside(self, call, [*stacks, *whole, *rest] if stack else self._parts())
