"""Trains one sealed job on several devices, whose hosts are the workers of a Dask cluster.

Dask moves only what any host sees: manifests, attestations, approvals and ciphertext.
"""

from grt.cluster.devices import Cluster

__all__ = ["Cluster"]
