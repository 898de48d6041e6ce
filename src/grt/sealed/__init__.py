"""Sealed inference and joint training, among owners and a host who need not trust each other."""

from grt.sealed.data_file import SealedData
from grt.sealed.description import describe
from grt.sealed.job import Job
from grt.sealed.language import prompt_records
from grt.sealed.manifests import new_manifest, new_training_manifest
from grt.sealed.model_file import SealedModel
from grt.sealed.party import Party

__all__ = [
    "Job",
    "Party",
    "SealedData",
    "SealedModel",
    "describe",
    "new_manifest",
    "new_training_manifest",
    "prompt_records",
]
