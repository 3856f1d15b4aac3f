"""Sends each step's metrics to TensorBoard, Weights & Biases, MLflow or a tracker of the user's."""

from trainyard_plugins.trackers.protocol import Outcome, TrackedRun, Tracker
from trainyard_plugins.trackers.tracking import Tracking

__all__ = ["Outcome", "TrackedRun", "Tracker", "Tracking"]
