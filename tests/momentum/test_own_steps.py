"""Training steps that are written by hand, in each backend's own way."""

import importlib

import keras
import numpy as np

import keras_snapshot as ks
from tests.momentum.common import by_batch, echo, replay, rolled_off, with_cv

library = importlib.import_module(keras.backend.backend())


class TensorFlowStep(keras.Sequential):
    def train_step(self, data):
        with library.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class TorchStep(keras.Sequential):
    def train_step(self, data):
        self.zero_grad()
        loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
        loss.backward()
        weights = self.trainable_weights
        with library.no_grad():
            self.optimizer.apply([weight.value.grad for weight in weights], weights)
        return {"loss": loss.detach()}


class JaxStep(keras.Sequential):
    def compute_loss_and_updates(self, trainable, others, x, y):
        found, others = self.stateless_call(trainable, others, x, training=True)
        return self.compute_loss(x, y, found), others

    def train_step(self, state, data):
        trainable, others, optimizer, metrics = state
        differentiate = library.value_and_grad(self.compute_loss_and_updates, has_aux=True)
        (loss, others), grads = differentiate(trainable, others, *data[:2])
        trainable, optimizer = self.optimizer.stateless_apply(optimizer, grads, trainable)
        return {"loss": loss}, (trainable, others, optimizer, metrics)


def test_a_step_written_by_hand_is_measured_and_feeds_the_optimizer():
    kind = {"tensorflow": TensorFlowStep, "torch": TorchStep, "jax": JaxStep}[library.__name__]
    losses = np.concatenate([with_cv(0.1), with_cv(0.5)])
    history = replay(echo(ks.RolloffSGD(1e-12, smoothing=0.0), kind), losses, 100)
    np.testing.assert_allclose(history["loss_cv"], by_batch(losses, 100), rtol=1e-5)
    np.testing.assert_allclose(history["momentum"], [0.9, rolled_off(0.05)], rtol=1e-5)
