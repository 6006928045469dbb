"""The members' part of a saved ensemble's config."""

import json
from typing import Any

import keras

from keras_snapshot.ground import architecture, copying, lora, model_configs, model_files, settings
from keras_snapshot.ground.signature import guessed_inputs
from keras_snapshot.models import tying


def to_config(members: list[keras.Model], inputs: Any) -> dict[str, Any]:
    """Describe `members`, uncompiled. `inputs` are those of their signature, if that is known."""
    own = [_settings_of(member) for member in members]
    forms: dict[str, bool] = {}  # One trial serves all members that are alike.

    def needs_full_form(member: keras.Model, its_settings: settings.Settings) -> bool:
        if not model_files.is_doubtful(member):
            return False
        key = json.dumps([architecture.describe(member), its_settings])
        if key not in forms:
            forms[key] = model_files.needs_full_form(member, inputs or guessed_inputs(member))
        return forms[key]

    config = model_configs.to_config(members, list(map(needs_full_form, members, own)))
    return {**config, "settings": own, "dtype_policy": copying.policy_of(members[-1])}


def _settings_of(member: keras.Model) -> settings.Settings:
    """Keras's own layers have theirs in their configs."""
    needs_any = model_files.is_doubtful(member) or lora.adapters(member)
    return settings.of_users_layers(settings.of(member), member) if needs_any else {}


def from_config(config: dict[str, Any]) -> list[keras.Model]:
    """The members, for which `build` is the next step."""
    with copying.under_policy(config.get("dtype_policy")):
        return tying.AsTheyAre(model_configs.from_config(config))


def build(members: list[keras.Model], config: dict[str, Any], inputs: Any) -> None:
    """Make the members of `config` ready for Keras to load their weights."""
    for member, own in zip(members, config.get("settings") or [{}] * len(members), strict=True):
        copying.build(member, inputs)
        settings.apply(member, own)
        lora.keep_factors_once(member)
