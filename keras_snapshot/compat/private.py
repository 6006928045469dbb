"""The private names of Keras that the package uses, and the check that this Keras has them.

Reading a name that is gone raises, but a trial of the user's model would take that for the model's
fault, and setting one raises nothing. So each feature calls `check` first. Importing calls nothing.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras

# For each feature, the class, function or module of Keras that has them, and the names.
NAMES = {
    "models": {
        "keras.Layer": "_layers _tracker _trainable_variables _non_trainable_variables _metrics "
        "_auto_config _build_shapes_dict _inbound_nodes _outbound_nodes _losses_override "
        "_convert_input_args _allow_non_tensor_positional_args _assert_input_compatibility "
        "_seed_generators _call_context_args _call_has_context_arg _lock_state",
        "keras.Variable": "_autocast _path",
        "keras.Model": "_compile_config _compile_loss _compile_metrics _loss_tracker "
        "_resolve_auto_jit_compile",
        "keras.Sequential": "_functional _keras_history",
        "keras.Function": "_nodes_by_depth",
        "keras.activations.sigmoid": "_keras_logits",
        "keras.src.backend.common": "AutocastScope masking",
        "keras.src.saving.saving_lib": "is_memory_sufficient",
        "keras.src.models.functional.Functional": "_standardize_inputs",
        "keras.src.trainers.data_adapters": "get_data_adapter",
    },
    "fit": {
        "keras.Model": "_initial_epoch",
        "keras.Model.fit": "epoch_iterator _eval_epoch_iterator",
        "keras.src.trainers.epoch_iterator.EpochIterator": "_enumerate_iterator",
        "keras.Optimizer": "_iterations _learning_rate _trainable_variables "
        "_model_variables_moving_average",
    },
    "backups": {
        "keras.callbacks.BackupAndRestore": "_save_model _load_model _current_epoch _weights_path "
        "_training_metadata_path _prev_weights_path _prev_training_metadata_path",
        "keras.src.utils": "file_utils",
    },
    "momentum": {
        "keras.Model": "_get_metrics_result_or_logs _compile_loss _metrics",
        "keras.Optimizer": "_backend_update_step _get_variable_index _use_weight_decay",
        "keras.src.trainers.compile_utils.CompileLoss": "_flat_losses",
    },
    "export": {"keras.layers.MultiHeadAttention": "_flash_attention"},
}
# Those that only one backend has.
BACKEND_NAMES = {
    ("jax", "fit"): {"keras.Model.fit": "_jax_state", "keras.Variable": "_value _layout"},
    ("tensorflow", "models"): {"keras.Model": "_default_save_signature"},
}


@functools.cache
def check(*features: str) -> None:
    """Raise unless the code of this Keras has the private names that `features` need."""
    backend = keras.backend.backend()
    tables = [own for one in features for own in (NAMES[one], BACKEND_NAMES.get((backend, one)))]
    missing = [
        f"{owner}.{name}"
        for table in filter(None, tables)
        for owner, names in table.items()
        for name in sorted(set(names.split()) - _names_in(owner))
    ]
    if missing:
        raise RuntimeError(
            f"keras_snapshot does not work with Keras {keras.__version__}, which no longer has "
            f"{', '.join(missing)}. Upgrade keras-snapshot, or install an earlier Keras."
        )


@contextlib.contextmanager
def patched(instance: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on one instance for a while, unseen by Keras's tracking."""
    state = vars(instance)
    before = {name: state[name] for name in attributes if name in state}
    state.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            state.pop(name, None)
        state.update(before)


def _names_in(path: str) -> set[str]:
    """The names that a module defines, or that the code of a function or of a class mentions."""
    owner = functools.reduce(lambda one, name: getattr(one, name, None), path.split(".")[1:], keras)
    if inspect.ismodule(owner):
        return set(vars(owner))
    members = [pair for kind in getattr(owner, "__mro__", ()) for pair in vars(kind).items()]
    names = {name for name, _ in members}
    for member in filter(inspect.isfunction, [owner, *(member for _, member in members)]):
        code = inspect.unwrap(member).__code__
        names.update(code.co_names, code.co_varnames)
    return names
