"""A run that takes no time, and the ways in which it ends."""

import signal

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from burnish import Objective, Trainer
from burnish.losses import squared_error

SGD = {"name": "sgd", "learning_rate": 0.1, "schedule": "constant"}


class Point(eqx.Module):
    x: jnp.ndarray


def distance(model, batch):
    return squared_error(model.x, batch["target"])


def trainer(out, trackers, settings=None, loss=distance, coefficients=None, **options):
    objective = Objective(loss, [{"target": np.ones(1, np.float32)}], optimizer=SGD, coefficients=coefficients)
    keys = {"train.steps": 6, "train.trackers": trackers} | (settings or {})
    return Trainer(Point(jnp.zeros(1)), objective, keys, out=out, **options)


def at_step(step, action):
    """The callbacks of a run that does something after one step."""
    return [lambda event: event.step == step and action()]


def sigterm():
    signal.raise_signal(signal.SIGTERM)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def mistake():
    raise ZeroDivisionError


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
