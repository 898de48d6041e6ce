"""Runs sealed inference and joint training, among owners and a host who need not trust each other.

Each `Party` encrypts its model or data at home, and releases its keys only to a TEE that has attested a
manifest which it approves. The host drives that TEE through a `Job`, and sees only ciphertext.
"""

from grt.sealed.data_file import SealedData
from grt.sealed.job import Job, RequestRefused
from grt.sealed.manifest_summary import describe, describe_tee, describe_tees
from grt.sealed.manifests import new_manifest, new_training_manifest
from grt.sealed.model_file import SealedModel
from grt.sealed.party import BuildChanged, Party
from grt.sealed.prompts import prompt_records
from grt.sealed.receipts import verify_receipt
from grt.sealed.sampling import Sampling
from grt.sealed.step_check import check_step

__all__ = [
    "BuildChanged",
    "Job",
    "Party",
    "RequestRefused",
    "Sampling",
    "SealedData",
    "SealedModel",
    "check_step",
    "describe",
    "describe_tee",
    "describe_tees",
    "new_manifest",
    "new_training_manifest",
    "prompt_records",
    "verify_receipt",
]
