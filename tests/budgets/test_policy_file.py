import pytest

from killcord.budgets.policy.file import PolicyError, load_policy, parse_policy

POLICY = """\
budgets:
  - name: every-run
    per: run
    limits: {steps: 50, tokens: 500k, usd: 2, seconds: 10m}
  - name: tenant-daily
    per: tenant
    window: day
    match: {service: support}
    limits: {usd: 100}
    mode: shadow
"""


def summary(policy):
    return [(b.name, b.per, b.window, dict(b.match), b.limits, b.shadow) for b in policy.budgets]


def test_a_policy_is_read_whole():
    assert summary(parse_policy(POLICY)) == [
        (
            "every-run",
            "run",
            None,
            {},
            {"steps": 50, "tokens": 500_000, "usd": 2 * 10**9, "seconds": 600 * 10**9},
            False,
        ),
        ("tenant-daily", "tenant", "day", {"service": {"support"}}, {"usd": 100 * 10**9}, True),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_policy_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "p.yaml").write_bytes(POLICY.replace("\n", "\r\n").encode(encoding))
    assert summary(load_policy(tmp_path / "p.yaml")) == summary(parse_policy(POLICY))


def limit(key, text):
    return parse_policy(f"budgets:\n- name: a\n  per: run\n  limits:\n    {key}: {text}\n").budgets[0].limits[key]


@pytest.mark.parametrize(
    ("key", "text", "amount"),
    [
        ("tokens", "1.5M", 1_500_000),
        ("tokens", "500 K", 500_000),
        ("tokens", "1,000,000", 10**6),
        ("tokens", "1_000", 1000),
        ("tokens", "1e6", 10**6),
        ("steps", "010", 10),
        ("steps", "0", 0),
        ("usd", "$2", 2 * 10**9),
        ("usd", "0.10 USD", 10**8),
        ("usd", "$1,250.50", 1_250_500_000_000),
        ("seconds", "90", 90 * 10**9),
        ("seconds", "1h30m", 5400 * 10**9),
        ("seconds", "2 minutes", 120 * 10**9),
        ("seconds", "250ms", 250 * 10**6),
    ],
)
def test_limits_are_read_as_people_write_them(key, text, amount):
    assert limit(key, text) == amount


@pytest.mark.parametrize(
    ("key", "text", "fix"),
    [
        ("steps", "-1", "is negative"),
        ("steps", "2.5", "not a whole number"),
        ("steps", "yes", "Write it like 50"),
        ("steps", "", "has no value"),
        ("tokens", "500.000", "could be 500 or 500000"),
        ("tokens", "1e99", "at most"),
        ("usd", "1,50", "Write it like 2"),
        ("usd", "€2", "US dollars"),
        ("usd", ".inf", "US dollars"),
        ("seconds", "10 fortnights", "10m"),
        ("seconds", "1h30", "1h30m"),
        ("seconds", "10M", "10m"),
    ],
)
def test_a_bad_limit_names_its_line_and_the_fix(key, text, fix):
    with pytest.raises(PolicyError, match=rf"^policy:5:\d+: {key}.*{fix}"):
        limit(key, text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps:", "stpes:", "policy:4:14: limits has no key 'stpes'. Did you mean 'steps'?"),
        ("budgets:", "budget:", "policy:1:1: the policy has no key 'budget'. Did you mean 'budgets'?"),
        ("500k", "500,000", "policy:4:37: limits has no key '000'. Inside braces a comma ends the value"),
        ("    per: run\n", "", "policy:2:5: a budget needs `per`"),
        ("per: run", "per: Run", "policy:3:10: per is 'Run', which would be read as a tag. Write 'run'"),
        ("  - name: tenant", "    name: tenant", "policy:5:5: name is set twice in a budget"),
        ("tenant-daily", "every-run", "policy:5:5: two budgets are named 'every-run'"),
        ("window: day", "window: week", "policy:7:13: window cannot be 'week'. Use one of: hour, day, month"),
        ("per: tenant", "per: run", "policy:7:13: a run's budget lasts as long as the run"),
        ("usd: 100", "seconds: 1", "policy:9:23: seconds applies within one run"),
        ("support", "\u201csupport\u201d", "policy:8:22: match.service is in curly quotes"),
        (
            "per: run",
            "per: \uff52\uff55\uff4e",
            "policy:3:10: per is '\uff52\uff55\uff4e', which would be read as a tag",
        ),
        ("{service:", "{service.name:", "policy:8:27: match has the key 'service.name', which would be read as a tag"),
        ("support", "support-*", "policy:8:22: match.service has a *, and match takes no patterns"),
        ("support", "sup\u200dport", "policy:8:22: match.service must be one line of at most 256 printable"),
        ("    mode", "\tmode", "policy:10:1: is not valid YAML"),
        (POLICY, "", "policy: is empty"),
        (POLICY, "[" * 100_000, "policy: is nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_the_file_the_place_and_the_fix(old, new, message):
    with pytest.raises(PolicyError) as raised:
        parse_policy(POLICY.replace(old, new))
    assert str(raised.value).startswith(message)


@pytest.mark.parametrize(
    ("old", "new", "fix"),
    [
        ("budgets:", "```yaml\nbudgets:", "Remove the lines with ```"),
        ("name: every", "name:\xa0every", "no-break space"),
        ("    mode", "\tmode", "not tabs"),
        ("{usd: 100}", "{usd: 100", "Check the indentation, brackets and quotes"),
    ],
)
def test_text_that_is_not_yaml_gets_the_fix_for_its_cause(old, new, fix):
    with pytest.raises(PolicyError, match=fix):
        parse_policy(POLICY.replace(old, new))


@pytest.mark.parametrize(
    ("typed", "sent"),
    [("cafe\u0301", "café"), ("a\xa0b", "a b"), ("👩\u200d💻", "👩\u200d💻")],
    ids=["accent", "space", "emoji"],
)
def test_a_match_holds_for_what_looks_the_same(typed, sent):
    assert parse_policy(POLICY.replace("support", typed)).plan({"service": sent}).shared


def test_budgets_can_share_limits_through_anchors():
    policy = parse_policy(
        """
        budgets:
          - {name: a, per: run, limits: &usual {steps: 5, tokens: 9}}
          - {name: b, per: agent, limits: {<<: *usual, steps: 2}}
        """
    )
    assert policy.budgets[1].limits == {"steps": 2, "tokens": 9}
