"""Secrets leave error text, and everything that helps a person stays."""

import random
import subprocess

import pydantic
import pytest

from killcord.protocol.redaction import REMOVED, error_text, redact, without_message

S = "FAKE0secret0value"
LEAKS = [
    f"403 Client Error: Forbidden for url: http://h/x?password={S}&sig={S}&page=2",
    f"https://h/x?key={S}",
    f"https://h/x?a=1&X-Amz-Signature={S}&X-Amz-Credential={S}&X-Amz-Security-Token={S}",
    f"https://h/cb?code={S}&access_token={S}#token={S}",
    f"https://h/x?subscription-key={S}&apikey={S}&client_secret={S}",
    f"postgresql://app:{S}@db/app",
    f"redis://:pa@{S}@cache:6379",
    f"Command 'deploy --api-key {S} --password={S} --token {S}' failed",
    str(subprocess.CalledProcessError(1, ["tool", "--api-key", S, "-H", f"x-api-key: {S}", "--key", S])),
    str(subprocess.CalledProcessError(1, ["curl", "-u", f"me:{S}"])),
    f"curl -u me:{S} -H 'Authorization: Basic {S}'",
    f"x-api-key: {S}\nx-goog-api-key:{S}\nOcp-Apim-Subscription-Key: {S}",
    f"Authorization: Token {S}",
    "Authorization: Token abcFAKE",
    "Authorization: Digest username=a, response=FAKE",
    f"Cookie: a=1; session={S}",
    f"authorization=Bearer%20{S}",
    f"Illegal header value b'Bearer {S}\\n'",
    str({"api_key": S, "Authorization": f"Digest {S}", "password": f"two words {S}", "token": S}),
    str([(b"x-api-key", S.encode()), ("cookie", f"a={S}")]),
    f'{{"apiKey":"{S}","refreshToken": "{S}"}}',
    f'"{{\\"password\\": \\"{S}\\"}}"',
    f"Client(api_key='{S}', password = \"{S}\")",
    f"host=db password={S} user=app",
    f"AccountName=a;AccountKey={S}==;",
    f"OPENAI_API_KEY={S} AWS_SECRET_ACCESS_KEY={S} GITHUB_TOKEN={S} run",
    f"Incorrect API key provided: {S}. You can find yours",
    f"Invalid token: {S}",
    *(f"refused {prefix}{S}" for prefix in ("sk-ant-", "sk_live_", "AIza", "ghp_", "xoxb-", "whsec_")),
    f"refused eyJhbGciOiJIUzI1NiJ9.{S}.{S}",
    f"for url: https://hooks.slack.com/services/T0/B0/{S}",
    f"Illegal header value b'{S}\\n'",
    f"Invalid leading whitespace in header value: '{S}\\n'",
    f"https://h/login?next=https%3A%2F%2Fh%2Fx%3Ftoken%3D{S}%26page%3D2",
    f"amqp://bob:ab/c#{S}@queue",
    'invalid percent-encoded token: "FAKE%zz"',
    str(subprocess.CalledProcessError(1, ["mysql", "-uroot", f"-p{S}"])),
    f"Max retries exceeded with url: /bot123456789:{S}/sendMessage",
    f"https://h/weather?q=Oslo&appid={S}",
    f"password: no{S}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{S}\n{S}\n-----END RSA PRIVATE KEY-----",
]
HARMLESS = [
    "KeyError: 'order'",
    "Could not read secret: permission denied",
    "password: field required",
    "Authorization: denied for user bob",
    "https://h:8443/orders?sort_key=name&to=jo@example.com",
    "password: Field required; api_key: Input should be a valid string",
    "max_tokens: 100 is too large; input_tokens=5, max_output_tokens=7",
    "SyntaxError: Unexpected token: <",
    "OutcomeUnknown: Operation 'refund' with key 'order-17' may have happened",
    'duplicate key value violates unique constraint "orders_pkey": Key (id)=(5) already exists',
    'password authentication failed for user "app"',
    "404 Client Error: Not Found for url: https://shop.example/orders/17?page=2&sort=name",
    "Error code: 429 - {'error': {'code': 'rate_limit_exceeded', 'message': 'Used 30000 tokens per min'}}",
    "Run 'job' was stopped (token_budget_exceeded): it has used 500 tokens",
    "risk-assessment failed; design=blue; bypass=true; mail jo@example.com",
    "Command '['git', 'push', '-u', 'origin']' returned non-zero exit status 1.",
]


@pytest.mark.parametrize("text", LEAKS)
def test_a_secret_is_removed_and_a_second_pass_changes_nothing(text):
    redacted = redact(text)
    assert "FAKE" not in redacted
    assert REMOVED in redacted
    assert redact(redacted) == redacted


@pytest.mark.parametrize("text", HARMLESS)
def test_other_text_is_untouched(text):
    assert redact(text) == text


def test_what_stands_around_a_secret_stays():
    assert redact(LEAKS[0]).endswith(f"Forbidden for url: http://h/x?password={REMOVED}&sig={REMOVED}&page=2")


def test_secrets_are_found_in_any_company():
    chance = random.Random(1)
    for _ in range(300):
        assert "FAKE" not in redact("\n".join(chance.sample(LEAKS + HARMLESS, 6)))


def test_the_shim_removes_the_keys_of_its_own_environment(monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "0123456789abcdef0123")
    assert error_text(OSError("0123456789abcdef0123 was refused")) == f"OSError: {REMOVED} was refused"


def test_a_key_that_ends_in_a_newline_is_removed_and_a_cache_key_stays(monkeypatch):
    monkeypatch.setenv("CRM_API_KEY", f"{S}\n")
    monkeypatch.setenv("CACHE_KEY", "customer_profile")
    assert error_text(KeyError(f"{S}\n in customer_profile")) == f"KeyError: '{REMOVED}\\n in customer_profile'"


@pytest.mark.parametrize(("variable", "exists"), [("PWD", False), ("OLDPWD", False), ("GOOGLE_CREDENTIALS", True)])
def test_a_path_in_the_environment_is_no_key(monkeypatch, tmp_path, variable, exists):
    monkeypatch.setenv(variable, path := str(tmp_path if exists else tmp_path / "gone"))
    monkeypatch.setenv("MYSQL_PWD", f"/{S}")
    assert error_text(OSError(f"{path}/report /{S}")) == f"OSError: {path}/report {REMOVED}"


def test_the_value_that_pydantic_refused_is_removed():
    with pytest.raises(pydantic.ValidationError) as refused:
        pydantic.TypeAdapter(int).validate_python(S)
    assert "FAKE" not in error_text(refused.value)
    assert "valid integer" in error_text(refused.value)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("OutputParserException: Invalid json output: Jo has flu", "OutputParserException: (dropped)"),
        ("openai.RateLimitError: Error code: 429 - Jo has flu", "openai.RateLimitError: 429 (dropped)"),
        ("HTTPError: 403 Client Error: Jo has flu", "HTTPError: 403 (dropped)"),
        ("TimeoutError", "TimeoutError"),
        ("Jo: has flu", "(dropped)"),
        ("months: Jo has flu", "(dropped)"),
    ],
)
def test_dropping_content_leaves_the_type_and_the_status(text, left):
    assert without_message(text) == without_message(left) == left
