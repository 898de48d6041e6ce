"""Derives a training step from an ordinary ONNX model, and runs it on plain data."""

from grt.training.plain import Trainer
from grt.training.step import TrainingStep
from grt_trust.jobs.training_manifest import Plan

__all__ = ["Plan", "Trainer", "TrainingStep"]
