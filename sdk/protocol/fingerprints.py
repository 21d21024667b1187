"""Digests by which the sidecar recognises a repeated request or tool call without seeing it."""

import hashlib
import json


def fingerprint(value: object) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, default=repr).encode()
    return hashlib.sha256(data).hexdigest()[:32]
