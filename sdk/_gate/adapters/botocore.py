"""botocore's signatures and errors. Its requests themselves pass through the adapters for http.client and aiohttp.

AWS signs a request's body, so a cap needs a new signature. boto3, aiobotocore, LiteLLM and the Anthropic and OpenAI
clients for AWS all sign with botocore, so the signer of each model request is kept until the gate has used it.
"""

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from typing import Any

from killcord._gate.providers import table
from killcord._gate.requests import Edits, Signer
from killcord._gate.target import RequestHead, split
from killcord.errors import KillcordError

_REMEMBERED = 1024
_SIGNED_HEADERS = re.compile(r"SignedHeaders=([^,\s]*)")
_signers: OrderedDict[str, Callable[[Any], None]] = OrderedDict()
"""By the Authorization header that each made."""


def sign(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> None:
    """Wraps `add_auth`. It may be called on a thread that is in no run."""
    original(*args, **kwargs)
    request = args[0] if args else kwargs["request"]
    if table.routes_at(split(request.url)[2]) and (signature := request.headers.get("Authorization")):
        _signers[signature] = original
        if len(_signers) > _REMEMBERED:
            _signers.popitem(last=False)


def signer_of(target: RequestHead) -> Signer | None:
    add_auth = _signers.get(target.headers.get("authorization", ""))
    return partial(_sign_again, add_auth) if add_auth else None


def _sign_again(add_auth: Callable[[Any], None], target: RequestHead, edits: Edits, own_body: bytes) -> dict[str, str]:
    names = "".join(_SIGNED_HEADERS.findall(target.headers["authorization"])).split(";")
    edited = {**target.headers, **edits.headers}
    headers = {name: edited[name] for name in names if edited.get(name) is not None}
    body = own_body if edits.body is None else edits.body
    if headers.get("x-amz-content-sha256", "UNSIGNED-PAYLOAD") != "UNSIGNED-PAYLOAD":
        headers["x-amz-content-sha256"] = sha256(body).hexdigest()
    request = sys.modules["botocore.awsrequest"].AWSRequest(target.method, target.url, headers, body)
    add_auth(request)
    return {name.lower(): value for name, value in request.headers.items()}


def send(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    with _unwrapped():
        return original(*args, **kwargs)


async def asend(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    with _unwrapped():
        return await original(*args, **kwargs)


@contextmanager
def _unwrapped() -> Iterator[None]:
    """botocore takes any error that it does not know for a broken connection, and would try again."""
    try:
        yield
    except Exception as error:
        if isinstance(ours := getattr(error, "kwargs", {}).get("error"), KillcordError):
            raise ours from None
        raise
