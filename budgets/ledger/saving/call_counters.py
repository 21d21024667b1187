"""Sums calls for the durable counters, so that a batch costs one addition per series."""

from collections import defaultdict
from collections.abc import Iterable

from killcord.budgets.records import CallRecord
from killcord.storage.database import Tx


class CallCounters:
    def __init__(self) -> None:
        self._calls: dict[tuple[str | None, str | None, str | None, str | None, int], list[CallRecord]]
        self._calls = defaultdict(list)

    def add(self, calls: Iterable[CallRecord], sign: int) -> None:
        for call in calls:
            self._calls[call.service, call.version, call.agent, call.model, sign].append(call)

    def flush(self, tx: Tx) -> None:
        for (*labels, sign), calls in self._calls.items():
            service, version, agent, model = [label or "" for label in labels]
            plain = read = written = output = cost = retry_cost = unreported = estimated = unpriced = 0
            for call in calls:
                uncached = call.input_tokens or 0
                if call.cache_read_tokens or call.cache_write_tokens:
                    cache_read, cache_write = call.cache_read_tokens or 0, call.cache_write_tokens or 0
                    uncached = max(uncached - cache_read - cache_write, 0)
                    read, written = read + cache_read, written + cache_write
                plain += uncached
                output += call.output_tokens or 0
                cost += call.nano_usd or 0
                if call.retry:
                    retry_cost += call.nano_usd or 0
                if call.input_tokens is None or call.output_tokens is None:
                    unreported += 1
                if call.estimated or call.unpriced:
                    estimated, unpriced = estimated + call.estimated, unpriced + call.unpriced
            for name, series, amount in (
                ("calls", (service, agent, model), len(calls)),
                ("nano_usd", (service, agent, model), cost),
                ("version_nano_usd", (service, version), cost),
                ("retry_nano_usd", (service, agent), retry_cost),
                ("unreported_calls", (service, model), unreported),
                ("estimated_calls", (service, model), estimated),
                ("unpriced_calls", (service, model), unpriced),
                ("tokens", (service, agent, model, "input"), plain),
                ("tokens", (service, agent, model, "cache_read"), read),
                ("tokens", (service, agent, model, "cache_write"), written),
                ("tokens", (service, agent, model, "output"), output),
            ):
                if amount:
                    tx.count(name, series, sign * amount)
        self._calls.clear()
