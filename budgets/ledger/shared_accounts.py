"""How an account that many runs share is named and stored."""

import json
from collections.abc import Mapping
from functools import lru_cache

import msgspec

from killcord.budgets.ledger.accounts import SharedAccount
from killcord.budgets.policy.model import FOREVER, Budget
from killcord.storage.database import DAY, Tx, replacing

_WINDOW_KEPT = 8 * DAY
_UNUSED_ACCOUNT_KEPT = 90 * DAY

_ACCOUNT = replacing("steps", "tokens", "nano_usd", "state")
_ACCOUNT_AND_EXPIRY = replacing("steps", "tokens", "nano_usd", "keep_until_ns", "state")

_encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(SharedAccount).decode


@lru_cache(maxsize=4096)
def names(budget: Budget, value: str, starts: int) -> tuple[str, str]:
    """A shared account's id, and what a message calls it."""
    scope = f"{budget.per} {value!r}" + (f" this {budget.window}" if budget.window else "")
    return json.dumps([budget.name, budget.per, value, budget.window, starts]), scope


def save(tx: Tx, accounts: Mapping[str, SharedAccount]) -> None:
    rows: dict[bool, list[tuple[object, ...]]] = {False: [], True: []}
    for account_id, account in accounts.items():
        account.used.clamp()
        account.held.clamp()
        unending = account.ends_ns == FOREVER
        keep = tx.now + _UNUSED_ACCOUNT_KEPT if unending else max(account.ends_ns, tx.now) + _WINDOW_KEPT
        used, extra = account.used, account.extra
        net = [
            used.steps - extra.get("steps", 0),
            used.tokens - extra.get("tokens", 0),
            used.usd - extra.get("usd", 0),
        ]
        window = (account.starts_ns, account.ends_ns)
        # An index entry costs a page to write, even when it does not change.
        same_expiry = not unending and account.ends_ns > tx.now
        row = (account_id, account.budget, *window, *net, min(keep, FOREVER), _encode(account))
        rows[same_expiry].append(row)
    tx.insert("accounts", rows[False], _ACCOUNT_AND_EXPIRY)
    tx.insert("accounts", rows[True], _ACCOUNT)
