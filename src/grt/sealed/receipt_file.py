"""Defines the file of a receipt, which a receiver makes from the statement that ends its sealed result."""

from typing import cast

from grt.errors import InputError
from grt_trust.jobs import documents
from grt_trust.jobs.documents import Document
from grt_trust.jobs.receipts import InferenceStatement, TrainingStatement, enclosed


class Receipt(Document, frozen=True, tag="grt receipt"):
    """Only `evidence` is signed. The rest is part of the result, which a saved text or adapter lacks."""

    evidence: bytes
    tokens: tuple[int, ...] = ()  # of a language model's answer, since text can be tokenised in many ways
    template: bytes = b""  # of an adapter


def evidence_in(enclosure: bytes) -> bytes:
    """Returns the signed file that ends a whole result."""
    if not (evidence := enclosed(enclosure)):
        raise InputError(
            "the result has no receipt, since an earlier release of grt sealed it; open it without one, "
            "or have the host upgrade grt and run the job again"
        )
    return evidence


def read_statement(body: bytes) -> InferenceStatement | TrainingStatement:
    statement = documents.decode(body, InferenceStatement, TrainingStatement)
    return cast(InferenceStatement | TrainingStatement, statement)
