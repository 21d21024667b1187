"""Reads the GenAI token metrics, cumulative or delta, as the tokens that are new in each export."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_DELTA, Metric

from killcord.budgets.usage.from_metrics import MetricUsage
from killcord.collector.dialects.logs import scalars
from killcord.collector.dialects.values import model_name, short
from killcord.storage.database import DAY, Lock, Tx

_METRICS = {
    # Each one's family, and which tokens it counts unless a label says. The families repeat each other.
    "gen_ai.client.token.usage": (1, None),
    "gen_ai.client.inference.usage.input_tokens": (2, "input"),
    "gen_ai.client.inference.usage.output_tokens": (2, "output"),
    "gen_ai.client.inference.operation.input_tokens": (3, "input"),
    "gen_ai.client.inference.operation.output_tokens": (3, "output"),
    "gen_ai.client.embeddings.operation.input_tokens": (3, "input"),
}
_TYPES = {"input": "input", "prompt": "input", "output": "output", "completion": "output"}
_MOST = 10**13


@dataclass(frozen=True, slots=True)
class Point:
    stream: str
    """A cumulative stream is one counter from its start time on. Each delta is a stream of its own."""
    total: MetricUsage
    subject: str
    """The same for all metrics that report one instrumentation's input, or output, for one model."""
    family: int


def points(request: ExportMetricsServiceRequest) -> list[Point]:
    found: list[Point] = []
    for resource_metrics in request.resource_metrics:
        resource = scalars(resource_metrics.resource.attributes)
        for scope_metrics in resource_metrics.scope_metrics:
            for metric in scope_metrics.metrics:
                if metric.name in _METRICS:
                    found += _points(metric, resource, scope_metrics.scope.name)
    return found


def _points(metric: Metric, resource: dict[str, Any], scope: str) -> Iterator[Point]:
    if (shape := metric.WhichOneof("data")) not in ("sum", "histogram", "exponential_histogram"):
        return
    family, named_kind = _METRICS[metric.name]
    data, emitter = getattr(metric, shape), (sorted(resource.items()), scope)
    cumulative = data.aggregation_temporality != AGGREGATION_TEMPORALITY_DELTA
    for point in data.data_points:
        labels = scalars(point.attributes)
        tokens = point.as_int or point.as_double if shape == "sum" else point.sum
        if (kind := named_kind or _TYPES.get(labels.get("gen_ai.token.type", ""))) and 0 <= tokens <= _MOST:
            times = (point.start_time_unix_nano, 0 if cumulative else point.time_unix_nano)
            total = MetricUsage(
                service=_name(resource.get("service.name")) or "",
                provider=_name(labels.get("gen_ai.provider.name") or labels.get("gen_ai.system")),
                model=model_name(_name(labels.get("gen_ai.response.model") or labels.get("gen_ai.request.model"))),
                kind=kind,
                tokens=round(tokens),
                per_call=0 if shape == "sum" else round(tokens / max(point.count, 1)),
            )
            stream = _digest(*emitter, sorted(labels.items()), times, *([metric.name] if named_kind else []))
            subject = _digest(*emitter, labels.get("gen_ai.request.model") or total.model, kind)
            yield Point(stream, total, subject, family)


def _digest(*identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def increases(tx: Tx, found: list[Point]) -> list[MetricUsage]:
    """What each point adds to the largest total seen of its stream, so that resent and overtaken points add nothing.

    Only the first family that reports a subject counts. It is remembered in a row like a stream's.
    """
    tx.lock(Lock.TRACES)
    keys = {key for point in found for key in (point.stream, point.subject)}
    totals: dict[str, int] = dict(tx.rows_in("SELECT id, tokens FROM metric_streams WHERE id IN ({})", keys))
    by_family = sorted(found, key=lambda point: point.family)
    found = [point for point in by_family if totals.setdefault(point.subject, point.family) == point.family]
    readings = []
    for point in found:
        if (added := point.total.tokens - totals.get(point.stream, 0)) > 0:
            totals[point.stream] = point.total.tokens
            readings.append(point.total._replace(tokens=added))
    tx.many(
        "INSERT INTO metric_streams VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
        "tokens = excluded.tokens, keep_until_ns = excluded.keep_until_ns",
        [(key, totals.get(key, 0), tx.now + DAY) for key in {key for p in found for key in (p.stream, p.subject)}],
    )
    return readings


def _name(value: object) -> str | None:
    return short(str(value).replace("\0", "\ufffd")) if value else None
