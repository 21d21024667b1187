"""Reads `gen_ai.client.token.usage`, cumulative or delta, as the tokens that are new in each export."""

import hashlib
from dataclasses import dataclass

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_DELTA

from killcord.budgets.usage.from_metrics import MetricUsage
from killcord.collector.dialects.logs import scalars
from killcord.collector.dialects.spellings import short
from killcord.storage.database import DAY, Lock, Tx

_METRIC = "gen_ai.client.token.usage"
_TYPES = {"input": "input", "prompt": "input", "output": "output", "completion": "output"}
_MOST = 10**13


@dataclass(frozen=True, slots=True)
class Point:
    stream: str
    """A cumulative stream is one counter from its start time on. Each delta is a stream of its own."""
    total: MetricUsage


def points(request: ExportMetricsServiceRequest) -> list[Point]:
    found = []
    for resource_metrics in request.resource_metrics:
        resource = scalars(resource_metrics.resource.attributes)
        for scope_metrics in resource_metrics.scope_metrics:
            for metric in scope_metrics.metrics:
                if metric.name != _METRIC:
                    continue
                data = metric.histogram if metric.HasField("histogram") else metric.exponential_histogram
                cumulative = data.aggregation_temporality != AGGREGATION_TEMPORALITY_DELTA
                for point in data.data_points:
                    labels = scalars(point.attributes)
                    if (kind := _TYPES.get(labels.get("gen_ai.token.type", ""))) and 0 <= point.sum <= _MOST:
                        times = (point.start_time_unix_nano, 0 if cumulative else point.time_unix_nano)
                        identity = (sorted(resource.items()), scope_metrics.scope.name, sorted(labels.items()), times)
                        total = MetricUsage(
                            service=_name(resource.get("service.name")) or "",
                            provider=_name(labels.get("gen_ai.provider.name") or labels.get("gen_ai.system")),
                            model=_name(labels.get("gen_ai.response.model") or labels.get("gen_ai.request.model")),
                            kind=kind,
                            tokens=round(point.sum),
                            per_call=round(point.sum / max(point.count, 1)),
                        )
                        found.append(Point(hashlib.sha256(repr(identity).encode()).hexdigest()[:32], total))
    return found


def increases(tx: Tx, found: list[Point]) -> list[MetricUsage]:
    """What each point adds to the largest total seen of its stream, so that resent and overtaken points add nothing."""
    tx.lock(Lock.TRACES)
    totals: dict[str, int] = dict(
        tx.rows_in("SELECT id, tokens FROM metric_streams WHERE id IN ({})", {point.stream for point in found})
    )
    readings = []
    for point in found:
        if (added := point.total.tokens - totals.get(point.stream, 0)) > 0:
            totals[point.stream] = point.total.tokens
            readings.append(point.total._replace(tokens=added))
    tx.many(
        "INSERT INTO metric_streams VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
        "tokens = excluded.tokens, keep_until_ns = excluded.keep_until_ns",
        [(p.stream, totals.get(p.stream, 0), tx.now + DAY) for p in found],
    )
    return readings


def _name(value: object) -> str | None:
    return short(str(value).replace("\0", "\ufffd")) if value else None
