"""The reference load as history receives it: requests of 512 spans, with the records that the ledger makes of them.

A trace has a root, 8 model calls and 7 tool calls. One request is built, and each copy gets new ids, times and counts.
"""

import re
from typing import Any

import numpy as np
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from killcord.budgets.records import CallRecord, RunRecord
from killcord.recovery.records import DeadLetter
from killcord.storage.database import SECOND

TRACES, SPANS_PER_TRACE, CALLS_PER_TRACE = 32, 16, 8
SPANS = TRACES * SPANS_PER_TRACE
AGENTS = ("triage", "researcher", "writer", "reviewer")
MODELS = ("gpt-4o", "gpt-4o-mini", "claude-sonnet-4-5")
_MARKS = {
    "trace": b"T" * 16,
    "span": b"S" * 8,
    "parent": b"P" * 8,
    "start": b"B" * 8,
    "end": b"E" * 8,
    "response": b"R" * 24,
    "tool_call": b"C" * 24,
    "input": b"\x18\xff\x7f",
    "output": b"\x18\xfe\x7f",
}


def _pairs(attributes: dict[str, str | int | float]) -> list[KeyValue]:
    fields = {str: "string_value", int: "int_value", float: "double_value"}
    return [KeyValue(key=key, value=AnyValue(**{fields[type(v)]: v})) for key, v in attributes.items()]


def _span(trace: int, place: int) -> Span:
    attributes: dict[str, str | int | float] = {"gen_ai.agent.name": AGENTS[place % 4]}
    if not place:
        attributes["gen_ai.operation.name"] = "invoke_agent"
    elif place <= CALLS_PER_TRACE:
        attributes |= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.request.model": MODELS[trace % 3],
            "gen_ai.response.model": MODELS[trace % 3],
            "gen_ai.request.temperature": 0.2,
            "gen_ai.request.max_tokens": 1024,
            "gen_ai.response.id": "chatcmpl-" + _MARKS["response"].decode(),
            "gen_ai.usage.input_tokens": 16383,
            "gen_ai.usage.output_tokens": 16382,
            "gen_ai.usage.cache_read.input_tokens": 0,
            "server.address": "api.openai.com",
            "gen_ai.input.messages": '[{"role":"user","content":"' + "Where is my order, and when? " * 12 + '"}]',
            "gen_ai.output.messages": '[{"role":"assistant","content":"' + "It ships tomorrow. " * 6 + '"}]',
        }
    else:
        attributes |= {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "search_orders",
            "gen_ai.tool.call.id": "call_" + _MARKS["tool_call"].decode(),
        }
    return Span(
        trace_id=_MARKS["trace"],
        span_id=_MARKS["span"],
        parent_span_id=_MARKS["parent"] if place else b"",
        name=str(attributes["gen_ai.operation.name"]),
        start_time_unix_nano=int.from_bytes(_MARKS["start"]),
        end_time_unix_nano=int.from_bytes(_MARKS["end"]),
        attributes=_pairs(attributes),
    )


class Load:
    def __init__(self, version: str, seed: int) -> None:
        request = ExportTraceServiceRequest()
        resource = request.resource_spans.add()
        resource.resource.attributes.extend(_pairs({"service.name": "shop", "service.version": version}))
        resource.scope_spans.add(spans=[_span(*divmod(n, SPANS_PER_TRACE)) for n in range(SPANS)]).scope.name = "app"
        template = request.SerializeToString()
        self._version = version
        self._random = np.random.default_rng(seed)
        self._bytes = np.frombuffer(template, np.uint8).copy()
        self._places = {
            name: np.add.outer([found.start() for found in re.finditer(re.escape(mark), template)], range(len(mark)))
            for name, mark in _MARKS.items()
        }

    def _fill(self, name: str, values: bytes) -> None:
        self._bytes[self._places[name].ravel()] = np.frombuffer(values, np.uint8)

    def _tokens(self, name: str, most: int) -> list[int]:
        counts = self._random.integers(128, most, TRACES * CALLS_PER_TRACE)
        self._fill(name, np.stack([counts * 0 + 0x18, counts % 128 + 128, counts // 128], 1).astype("u1").tobytes())
        return list(counts.tolist())

    def request(self, now: int) -> bytes:
        self._stamp(now)
        return self._bytes.tobytes()

    def _stamp(self, now: int) -> tuple[Any, ...]:
        random = self._random
        traces = [random.bytes(16) for _ in range(TRACES)]
        spans = np.frombuffer(random.bytes(8 * SPANS), "V8").reshape(TRACES, -1)
        starts = now - 20 * SECOND + np.arange(SPANS) % SPANS_PER_TRACE * SECOND + random.integers(0, 10**8, SPANS)
        ends = starts + random.integers(10**8, 9 * 10**8, SPANS)
        ends[::SPANS_PER_TRACE] = now
        responses = random.bytes(12 * TRACES * CALLS_PER_TRACE).hex()
        self._fill("trace", b"".join(trace * SPANS_PER_TRACE for trace in traces))
        self._fill("span", spans.tobytes())
        self._fill("parent", spans[:, 0].repeat(SPANS_PER_TRACE - 1).tobytes())
        self._fill("start", starts.astype("<u8").tobytes())
        self._fill("end", ends.astype("<u8").tobytes())
        self._fill("response", responses.encode())
        self._fill("tool_call", random.bytes(12 * len(self._places["tool_call"])).hex().encode())
        inputs, outputs = self._tokens("input", 8000), self._tokens("output", 900)
        return traces, spans, starts, ends, responses, inputs, outputs

    def next(self, now: int) -> tuple[bytes, list[CallRecord], list[RunRecord], list[DeadLetter]]:
        """A request, with the records that the ledger would make of it."""
        traces, spans, starts, ends, responses, inputs, outputs = self._stamp(now)
        calls, runs, letters = [], [], []
        span_ids, started, ended = spans.tobytes().hex(), starts.tolist(), ends.tolist()
        for number, trace in enumerate(trace.hex() for trace in traces):
            for place in range(1, CALLS_PER_TRACE + 1):
                at, call = number * SPANS_PER_TRACE + place, len(calls)
                span = span_ids[at * 16 : at * 16 + 16]
                who = (AGENTS[place % 4], "shop", self._version, MODELS[number % 3], "openai")
                response = "chatcmpl-" + responses[call * 24 : call * 24 + 24]
                usage = (inputs[call], outputs[call], 0, None, None, inputs[call] * 2500 + outputs[call] * 10_000)
                row = (trace + span, now, False, trace, trace, span, *who, response, started[at], ended[at], *usage)
                calls.append(CallRecord(*row, False))  # type: ignore[call-arg]
            runs.append(self._run(trace, now, calls[-CALLS_PER_TRACE:]))
            if runs[-1].kill_reason:
                where = {"service": "shop", "version": self._version, "agent": AGENTS[number % 4], "trace_id": trace}
                letters.append(
                    DeadLetter(trace, now, False, trace, "kill", runs[-1].kill_reason, now, first_of_run=True, **where)
                )
        return self._bytes.tobytes(), calls, runs, letters

    def _run(self, trace: str, now: int, calls: list[CallRecord]) -> RunRecord:
        killed = trace < "03"
        return RunRecord(
            id=trace,
            received_ns=now,
            deleted=False,
            name="support",
            service="shop",
            version=self._version,
            tags={"tenant": f"tenant-{trace[-2:]}"},
            trace_id=trace,
            guarded=False,
            state="killed" if killed else "completed",
            started_ns=now - 20 * SECOND,
            ended_ns=now,
            elapsed_ns=20 * SECOND,
            steps=len(calls),
            tokens=sum((call.input_tokens or 0) + (call.output_tokens or 0) for call in calls),
            nano_usd=sum(call.nano_usd or 0 for call in calls),
            tool_calls=SPANS_PER_TRACE - CALLS_PER_TRACE - 1,
            retries=0,
            unreported_calls=0,
            estimated_calls=0,
            unpriced_calls=0,
            kill_reason="cost_budget_exceeded" if killed else None,
            kill_budget="every-run" if killed else None,
            kill_message=None,
            shadow_kill_reason=None,
            error=None,
        )
