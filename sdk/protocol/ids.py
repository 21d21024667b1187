"""Ids for requests, and digests by which the sidecar recognises a repeat without seeing it."""

import hashlib
import json
import os


def fingerprint(value: object) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, default=repr).encode()
    return hashlib.sha256(data).hexdigest()[:32]


def new_id() -> str:
    return os.urandom(16).hex()
