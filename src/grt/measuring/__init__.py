"""Works out the measurements that a TEE and a recorder will attest, without starting either.

`expected` puts them together from `wheels`, and from a Python installation that `installation` asks.
"""
