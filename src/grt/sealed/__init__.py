"""Sealed inference: a model's owner, the data's owners and the host need not trust each other."""

from grt.sealed.job import Job
from grt.sealed.language import prompt_records
from grt.sealed.manifests import describe, new_manifest
from grt.sealed.model_file import SealedModel
from grt.sealed.party import Party

__all__ = ["Job", "Party", "SealedModel", "describe", "new_manifest", "prompt_records"]
