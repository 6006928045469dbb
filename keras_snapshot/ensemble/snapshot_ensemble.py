"""Several models as one."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras

from keras_snapshot.compat import files, layer_utils, origins
from keras_snapshot.compat.private import patched
from keras_snapshot.ensemble import exporting, loading, saving
from keras_snapshot.ensemble.base import MemberModel
from keras_snapshot.ensemble.core import checked_shares, checked_views
from keras_snapshot.ensemble.execution import checked_execution
from keras_snapshot.ensemble.loading import MemberLoader, ModelSource
from keras_snapshot.ensemble.uncertainty import WithUncertainty
from keras_snapshot.ensemble.weight_sharing import PreparedMembers
from keras_snapshot.ensemble.wrappers import FunctionModel, MemberPredictor
from keras_snapshot.utils import arguments
from keras_snapshot.utils.progress import stages


@keras.saving.register_keras_serializable("keras_snapshot")
class SnapshotEnsemble(MemberModel):
    """The mean of several models, as a drop-in for any one of them.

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

    Raises:
        ValueError: If the members differ in their inputs or outputs, or `member_weights` or `views`
            does not have an entry for each.

    Example:
        ```python
        ensemble = ks.SnapshotEnsemble.from_directory("run")
        ensemble.evaluate(x_test, y_test)
        ensemble.export("serving/1")
        ```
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
        self.core.execution = checked_execution(execution)
        if execution == "stacked" and self.built and not isinstance(members, PreparedMembers):
            self.core.runner().stack_for(execution)  # Raises now if they cannot be.

    @classmethod
    def from_directory(
        cls,
        directory: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        last: int | None = None,
        model: ModelSource | None = None,
        custom_objects: dict[str, Any] | None = None,
        member_weights: Sequence[float] | str | None = None,
        temperature: float | Mapping[str, float] | None = None,
        views: Sequence[keras.Layer | None] | None = None,
        output_kinds: Any = None,
        execution: str = "auto",
        safe_mode: bool = True,
        skip_damaged: bool = False,
        verbose: Any = "auto",
    ) -> Self:
        """Load the snapshots of a run, with its loss and metrics.

        Args:
            directory: The directory of a run, or a list of them to pool.
            last: How many of each run's newest snapshots to load. Defaults to all.
            model: A model with the run's architecture and vocabularies, which is copied and left
                unchanged, or a function that builds a new one at each call. Needed for a run saved
                as weights alone, and for models that Keras cannot rebuild from a file.
            custom_objects: Custom layers, losses and metrics, by name.
            member_weights: A weight for each snapshot that is loaded, oldest first, or `"equal"`
                for the plain mean. By default they follow from what the run recorded.
            temperature: For the outputs that have classes, or a dict by output name. By default it
                is the run's own, if the members and their weights are too, and otherwise 1.
            views: A view for each snapshot that is loaded, oldest first.
            output_kinds: Overrules the kinds that the run recorded.
            execution: How the members are run.
            safe_mode: `False` lets a snapshot run the code of its `Lambda` layers.
            skip_damaged: Whether to leave out, with a warning, a snapshot that is missing or
                damaged, and to do without a manifest that cannot be read.
            verbose: `"auto"` shows progress once loading has proved long, 1 always, and 0 never.

        Returns:
            An ensemble of the snapshots, oldest first.

        Raises:
            FileNotFoundError: If `directory` holds no run, or a snapshot is missing.
            ValueError: If a file is damaged, or Keras cannot rebuild the model without `model` or
                `custom_objects`.

        Example:
            ```python
            ensemble = ks.SnapshotEnsemble.from_directory("run", last=3)
            ```
        """
        checked_execution(execution)
        given = (
            None
            if isinstance(member_weights, str) and member_weights == "equal"
            else member_weights
        )

        def check_count(count: int) -> None:
            checked_shares(given, count)
            checked_views(views, count)

        with keras.saving.custom_object_scope(custom_objects or {}), stages(verbose) as announce:
            loader = MemberLoader(model, safe_mode, announce)
            run = loading.load_runs(directory, loader, last, skip_damaged, check_count)
            own = [run.shares[file] for file in run.files]
            shares = run.of_members(
                own if member_weights is None else checked_shares(given, len(own))
            )
            ensemble = cls(
                PreparedMembers(run.members.values()),
                member_weights=shares if member_weights is not None or any(shares or ()) else None,
                views=run.of_members(views),
                output_kinds=output_kinds,
                execution=execution,
            )
            core = ensemble.core
            core.run, core.names = run.history(), run.names()
            if run.manifest:
                core.restore_signature(run.manifest.signature)
                ensemble._compile_from_json(run.manifest.objectives, fallback=model)
                if core.signature and run.manifest.dtype_policy is None and output_kinds is None:
                    core.signature = loading.with_mended_kinds(
                        core.signature, core.newest, core.loss
                    )
        if temperature is not None:
            core.set_temperature(temperature)
        elif member_weights is None and output_kinds is None:
            core.temperatures = run.temperatures
        return ensemble

    @classmethod
    def from_files(
        cls,
        filepaths: Sequence[str | os.PathLike[str]],
        *,
        model: ModelSource | None = None,
        custom_objects: dict[str, Any] | None = None,
        safe_mode: bool = True,
        verbose: Any = "auto",
        **kwargs: Any,
    ) -> Self:
        """Load any Keras files, such as those of `ModelCheckpoint`.

        The loss and metrics are those of `model`, or else of the last file.

        Args:
            filepaths: `.keras` or `.weights.h5` files, oldest first.
            model: As for `from_directory`. Needed for files of weights alone.
            custom_objects: Custom layers, losses and metrics, by name.
            safe_mode: `False` lets a file run the code of its `Lambda` layers.
            verbose: As for `from_directory`.
            **kwargs: The constructor's options, such as `member_weights`.

        Returns:
            An ensemble with a member for each file.

        Raises:
            FileNotFoundError: If a file does not exist.
            ValueError: If Keras cannot rebuild a model without `model` or `custom_objects`.

        Example:
            ```python
            ensemble = ks.SnapshotEnsemble.from_files(["epoch-10.keras", "epoch-20.keras"])
            ```
        """
        paths = [files.expanded(path) for path in arguments.sequence("filepaths", filepaths)]
        with keras.saving.custom_object_scope(custom_objects or {}), stages(verbose) as announce:
            members, found = loading.load_files(paths, MemberLoader(model, safe_mode, announce))
            ensemble = cls(PreparedMembers(members), **kwargs)
            ensemble.core.names = loading.names_of_files(paths)
            if found:
                ensemble._compile_from_json(found, fallback=model)
        return ensemble

    @property
    def execution(self) -> str:
        return self.core.execution

    def call(self, inputs: Any, training: bool = False, mask: Any = None) -> Any:
        return self.core.combine(inputs, self.core.results(inputs, training, mask))

    def test_step(self, *args: Any) -> Any:
        # Penalties cannot leave a stacked pass, and "auto" stacks no layer that may have one.
        choice = "auto" if self.core.execution == "stacked" else self.core.execution
        with patched(self.core, execution=choice):
            return super().test_step(*args)

    def predict_members(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
    ) -> Any:
        """Each member's predictions, from one pass over `x`.

        Args:
            x, batch_size, verbose, steps: As for `predict`.

        Returns:
            For each output, an array of shape `(members, samples, ...)`.

        Raises:
            ValueError: If `x` does not fit the members' inputs.

        Example:
            ```python
            spread = ensemble.predict_members(x_test).std(axis=0)
            ```
        """
        x = self.core.tokenized(x)[0]
        options = {"batch_size": batch_size, "verbose": verbose, "steps": steps}
        if not origins.overrides(self, "predict_step"):
            return self.core.predictor(self).predict(x, **options)

        def own_steps(inputs: Any) -> list[Any]:
            data = keras.utils.pack_x_y_sample_weight(inputs)
            return [self.core.member_prediction(index, data) for index in range(len(self.members))]

        return MemberPredictor(self, own_steps).predict(x, **options)

    def save_member(
        self, index: int, filepath: str | os.PathLike[str], overwrite: bool = True
    ) -> None:
        """Write one member as an ordinary Keras file, with all its weights and no optimizer state.

        Args:
            index: Its place in `members`. The newest is -1.
            filepath: A path that ends in `.keras`.
            overwrite: As for `save`.

        Raises:
            ValueError: If there is no such member, or it would not load as it is.

        Example:
            ```python
            ensemble.save_member(-1, "newest.keras")
            ```
        """
        count, known = len(self.members), self.core.signature
        member = self.members[arguments.whole_number("index", index, -count, count - 1)]
        saving.save_member(member, known and known.inputs, filepath, overwrite)

    def with_uncertainty(self) -> keras.Model:
        """A model that gives the predictions and their uncertainty, from one run of the members.

        It predicts, saves and exports as the ensemble does, and gives a dict. Each prediction is
        under its output's name. Classes add `"entropy"`, `"mutual_information"` and
        `"disagreement"`, and real values add `"spread"`. With several outputs, those keys begin
        with the output's name, as in `"label_entropy"`.

        Returns:
            A model that shares its members with this one.

        Example:
            ```python
            entropy = ensemble.with_uncertainty().predict(x_test)["entropy"]
            ```
        """
        if len(self.core.active) == 1 < len(self.members):
            warnings.warn(
                "Only one member has a weight above 0, so the members never disagree. Load them "
                'with member_weights="equal" to measure that.',
                stacklevel=2,
            )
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

        Raises:
            ImportError: If a SavedModel is asked for, and TensorFlow is not installed.
            NotImplementedError: If a SavedModel is asked for on the PyTorch backend.

        Example:
            ```python
            ensemble.export("serving/1")
            ```
        """
        known = self.core.signature_to_export(input_signature)
        served = self._served(checked_execution(execution or self.core.execution))
        options = filepath, format, verbose, input_signature, kwargs
        exporting.export_model(served, self.core.members, known, *options)

    def derive(
        self,
        *,
        indices: Sequence[int] | None = None,
        member_weights: Sequence[float] | None = None,
        temperatures: Mapping[str, float] | None = None,
        make: Callable[..., Any] | None = None,
    ) -> Self:
        """An ensemble of the same members, like this one in all that is not given here.

        Args:
            indices: The members to keep, in their new order. Their views, weights and records in
                the run's history go with them.
            member_weights: A weight for each member that is kept.
            temperatures: By output name. The other outputs keep theirs.
            make: What makes the new model, if it is not of the ensemble's class.
        """
        kept = range(len(self.members)) if indices is None else indices
        if member_weights is None:
            member_weights = [self.member_weights[index] for index in kept]
        derived: Self = (make or functools.partial(type(self), execution=self.execution))(
            PreparedMembers(self.members[index] for index in kept),
            member_weights=member_weights,
            views=[self.views[index] for index in kept],
            output_kinds=self.core.output_kinds,
        )
        derived.core.take_over(self.core, kept)
        derived.core.temperatures.update(temperatures or {})
        derived._compile_as(self)
        derived.run_eagerly = self.run_eagerly
        derived.jit_compile = self.jit_compile and derived.supports_jit
        return derived

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "execution": self.core.execution}

    def _served(self, choice: str) -> keras.Model:
        """The ensemble for an export. If that is stacked, so are its weights, once and for all."""
        runner = self.core.runner()
        stack = runner.stack_for(choice)
        columns = stack.columns if stack else []
        stacks = [
            keras.Variable(keras.ops.stack([one.value for one in column]), name=column[-1].name)
            for column in columns
        ]
        stacked = {id(weight) for column in columns for weight in column}
        # Whole layers where possible, since a lookup's table is no variable.
        layers = [layer for part in self.core.layers for layer in layer_utils.all_layers(part)]
        whole = [layer for layer in layers if stacked.isdisjoint(map(id, layer.variables))]
        rest = [
            one for part in self.core.layers for one in part.variables if id(one) not in stacked
        ]

        def call(inputs: Any) -> Any:
            how, values = (
                "stacked" if stack else "sequential",
                list(map(layer_utils.uncast, stacks)),
            )
            return self.core.combine(inputs, runner.results(inputs, None, how, values))

        return FunctionModel(self, call, [*stacks, *whole, *rest] if stack else self.core.layers)
