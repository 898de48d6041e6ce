"""Derives a training step from an ordinary ONNX model, and runs it on plain data."""

from grt.training.lora_step import LoraStep
from grt.training.peft_adapter import PeftAdapter
from grt.training.readers.examples import DataFile
from grt.training.step import TrainingStep
from grt.training.trainer import Trainer
from grt_trust.jobs.training_manifest import Plan

__all__ = ["DataFile", "LoraStep", "PeftAdapter", "Plan", "Trainer", "TrainingStep"]
