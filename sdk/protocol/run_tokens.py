"""A token for one run and the runs inside it. Whoever has the agents' token can make one, and check one."""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode

_PREFIX = "run."


def for_run(token: str, run_id: str) -> str:
    """A run's token cannot make another, so it is passed on as it is."""
    if token.startswith(_PREFIX):
        return token
    named = urlsafe_b64encode(run_id.encode()).decode().rstrip("=")
    return f"{_PREFIX}{named}.{hmac.new(token.encode(), f'{_PREFIX}{named}'.encode(), 'sha256').hexdigest()}"


def run_of(given: str, token: str) -> str | None:
    """The run that `given` is for, if it was made with this token."""
    try:
        run_id = urlsafe_b64decode(given.removeprefix(_PREFIX).partition(".")[0] + "==").decode()
    except ValueError:
        return None
    return (
        run_id
        if given.startswith(_PREFIX) and hmac.compare_digest(given.encode(), for_run(token, run_id).encode())
        else None
    )
