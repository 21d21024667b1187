"""Takes secrets out of error text. All error text that is stored or sent passes through `redact`.

Errors quote URLs, headers, command lines and keyword arguments. A secret is recognised by the name in front of it, as
in `?password=…` or `--api-key …`, or by its own shape, as in `sk-…`. Every pattern takes linear time.
"""

import os
import re
from contextlib import suppress
from functools import cache, lru_cache

REMOVED = "[key removed]"
DROPPED = "(dropped)"
MAX_ERROR = 4096

# The end of a name that stands for a secret wherever it appears.
_SECRET = (
    r"(?:pass(?:word|wd|phrase)|pwd|secret|credentials?|(?:api|access|account|auth|client|encryption|functions|"
    r"license|master|private|secret|signing|subscription)[-_ ]?key|(?<=[a-z])[-_]?token)"
)
# These also mean other things, so they count only in a URL, in an option or before an equals sign.
_SHORT = r"(?:token|sig|signature|auth|pass|jwt)"
_QUOTE = r"""\\?['"]"""
_VALUE = rf"""(?:b?(?P<quote>{_QUOTE}))?(?P<secret>(?(quote)(?:(?!(?P=quote))[^\n])+|[^\s&'"]*[^\s&'",;)\]}}]))"""
_COMPLAINT = (
    r"(?:access|cannot|could|denied|expired|failed|field|incorrect|invalid|is|missing|must|no|not|permission|"
    r"required|too|unknown|wrong)(?= [a-z]|$)"
)
_SENTENCE = rf"(?:(?-i:[A-Z][a-z]+ [a-z]+)|{_COMPLAINT})"
"""As in "password: Field required" or "secret: permission denied", which quote no secret."""
_DATA_KEY = r"(?:cache|group|idempotency|object|order|page|partition|primary|routing|sort|start)[-_]?key"
"""Keys that unlock nothing."""
_HAS_DIGIT = r"(?=[\w.~+/=-]{0,200}\d)"

_NAMED = [
    rf"(?:authorization|cookie){_QUOTE}\s?[:,]\s?{_VALUE}",
    rf"""(?:authorization|cookie) ?[:=] ?(?! |{_COMPLAINT})(?P<secret>[^\n'"]+)""",
    rf"(?:header value:?|percent-encoded token:) (?=b?{_QUOTE}){_VALUE}",
    rf"{_SECRET}(?:{_QUOTE})?(?:=| = | ?: ?(?! |{_SENTENCE})){_VALUE}",
    rf"(?:{_SECRET}|(?<![\w-])--[\w-]{{0,32}}(?:key|{_SHORT})){_QUOTE}, ?(?=b?{_QUOTE}){_VALUE}",
    rf"(?<![\w-])--[\w-]{{0,32}}(?:{_SECRET}|key|{_SHORT})[= ](?!-){_VALUE}",
    rf"(?<![a-z]){_SHORT}(?:=|{_QUOTE}: ?){_VALUE}",
    rf"""[?&](?!{_DATA_KEY}=)(?:[\w.-]{{0,32}}key|code|appid)=(?P<secret>[^&\s'"]+)""",
    rf"""(?:%3F|%26)[\w.-]{{0,32}}(?:{_SECRET}|key|{_SHORT})%3D(?P<secret>(?:(?!%26)[^&\s'"])+)""",
    rf"(?:api[-_ ]?key(?: provided| is)?:?|token:?|basic) {_HAS_DIGIT}(?P<secret>[\w.~+/=*-]{{16,}})",
    r"bearer(?: |%20)(?P<secret>[\w.~+/=%-]{8,})",
    r"""://(?P<secret>[^/\s'"]{1,512})(?=@)""",
    r"""://(?P<secret>[^/\s:'"[]{1,128}:(?!\d{1,5}[/?#])[^\s'"]{1,512})(?=@)""",
    r"""\b(?:mysql\w{0,8}|mariadb)\b[^\n]{0,200}?[ '"]-p(?P<secret>[^\s'"]+)""",
    rf"""(?<![\w-])(?:-u|--user)(?: |{_QUOTE}, ?{_QUOTE})[^\s:'"]{{1,128}}:(?P<secret>[^\s'"]+)""",
    r"(?:hooks\.slack\.com/\w+/|discord\.com/api/webhooks/|/bot(?=\d{6,12}:))(?P<secret>[\w/:-]+)",
]
_SHAPED = [
    r"\b(?P<secret>(?:sk-|[sr]k_(?:live|test)_|whsec_|AIza|gh[opsur]_|github_pat_|glpat-|xox[a-z]-)[\w*-]{8,})",
    r"\b(?P<secret>(?:hf_|gsk_|xai-|pplx-|r8_)[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16}\b|ya29\.[\w.-]{20,})",
    r"(?<![\w-])(?P<secret>eyJ[\w-]{8,}\.[\w.-]{8,})",
    r"(?<![\w+/-])(?P<secret>EAA[A-Za-z0-9]{60,})",
    # pydantic quotes the value that it refused, which may be a password that was too short.
    r"input_value=(?P<secret>[^\n]{1,200}?)(?=, input_type=)",
]
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,32}PRIVATE KEY-----(?P<secret>[\w\s+/=\\]+)")
_CLUES = re.compile(
    r"key|token|pass|pwd|secret|sig|auth|cred|cookie|jwt|code=|basic |bearer|@|-u|hooks|/bot|input_value|"
    r"header value|appid|mysql|mariadb|k-|k_[lt]|whsec_|aiza|gh._|pat[_-]|xox|hf_|gsk_|xai-|pplx-|r8_|a[ks]ia|ya29|eyj|"
    r"eaa"
)
"""Each pattern needs one of these, in lower case. Most lines have none, and this is far quicker than the patterns."""
_REMEMBERED_LINE = 512
_SECRET_VARIABLE = re.compile(rf"(?!(?:.*{_DATA_KEY}|(?:old)?pwd)$)(?:.*{_SECRET}|.*_key|token)", re.IGNORECASE)
_SECRET_NAME = re.compile(rf"(?:.*(?:{_SECRET}|authorization|cookie)|(?:.*[-_. ])?(?:token|jwt))", re.IGNORECASE)
_DATA_TOKEN = re.compile(
    r"(?:(?:next[-_]?)?(?:page|continuation|sync)|next|pagination|cursor|idempotency|[be]os|pad|stop)[-_]?token",
    re.IGNORECASE,
)
"""Tokens that unlock nothing. Facebook's `page_token` does, and is known by its shape."""
_SHORTEST_VARIABLE = 12
_TYPE = re.compile(r"(?:[a-z_][\w.]{0,80}\.)?_?[A-Z]\w{0,80}")
_ERROR_TYPE = re.compile(r"Error|Exception|Exceeded|Failed|Unknown|Required|Conflict|Rejected|Retryable|Timeout|Exit")
_STATUS = re.compile(r" ?(?:Error code: |status_code: |HTTP Error |(?:Client|Server) error ')?([45]\d\d)\b")


def redact(text: str) -> str:
    """The text with `REMOVED` in place of each secret. Redacting it again changes nothing."""
    # The placeholder has a space and brackets, at which a pattern would cut it.
    text = text.replace("\0", "").replace(REMOVED, "\0")
    lines = _PRIVATE_KEY.sub(_remove, text).split("\n")
    redacted = (_remembered(line) if len(line) <= _REMEMBERED_LINE else _redact_line(line) for line in lines)
    return "\n".join(redacted).replace("\0", REMOVED)


@cache
def _patterns() -> list[re.Pattern[str]]:
    """Compiled at the first error, so that importing the shim does not pay for it."""
    return [*(re.compile(pattern, re.IGNORECASE) for pattern in _NAMED), *map(re.compile, _SHAPED)]


def _redact_line(line: str) -> str:
    for pattern in _patterns() if _CLUES.search(line.lower()) else ():
        line = pattern.sub(_remove, line)
    return line


_remembered = lru_cache(maxsize=4096)(_redact_line)
"""The lines of stack traces repeat."""


def _remove(match: re.Match[str]) -> str:
    start, end = match.span("secret")
    return f"{match.string[match.start() : start]}\0{match.string[end : match.end()]}"


@lru_cache(maxsize=4096)
def _is_secret_name(ending: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(ending)) and not _DATA_TOKEN.fullmatch(ending)


def names_a_secret(key: str) -> bool:
    """Whether the value under a key such as `password` or `x-api-key` is one."""
    return _is_secret_name(key[-32:])


def without_message(text: str) -> str:
    """Only an error's type and HTTP status, for `--drop-content`: any other part may quote a prompt or a reply."""
    kind, _, message = text.partition(":")
    if not (_TYPE.fullmatch(kind) and _ERROR_TYPE.search(kind)):
        return DROPPED
    status = _STATUS.match(message)
    return f"{kind}: {status[1]} {DROPPED}" if status else f"{kind}: {DROPPED}" if message else kind


def stored_error(text: str, drop_content: bool) -> str:
    """What the sidecar keeps of an error, whoever sent it."""
    return without_message(text) if drop_content else redact(text)[:MAX_ERROR]


def error_text(error: BaseException) -> str:
    """`Type: message`, as text that the ledger takes."""
    text = type(error).__name__
    with suppress(Exception):
        text = f"{text}: {error}".removesuffix(": ")
    return safe_text(text)


def safe_text(text: str) -> str:
    """For the shim, which also knows the keys in its own environment, whatever they look like."""
    return redact(without_own_keys(text[: 4 * MAX_ERROR].encode(errors="replace").decode()))[:MAX_ERROR]


def without_own_keys(text: str) -> str:
    """Removes the values of this process's secret environment variables."""
    for name, value in os.environ.items():
        # A mounted secret file often ends in a newline.
        if len(key := value.strip()) >= _SHORTEST_VARIABLE and key in text and _holds_a_secret(name, key):
            text = text.replace(key, REMOVED)
    return text


def _holds_a_secret(variable: str, value: str) -> bool:
    """`GOOGLE_APPLICATION_CREDENTIALS` and `START_PWD` only name a file or a folder."""
    return bool(_SECRET_VARIABLE.fullmatch(variable)) and not (os.path.isabs(value) and os.path.exists(value))
