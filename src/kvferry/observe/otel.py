"""A trace of each request, for OpenTelemetry: a span, with one inside it for each attempt."""

import os

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvferry.observe.observer import Observer
from kvferry.protocol.events import Event, RequestEnded


class Traces(Observer):
    """The `OTEL_*` variables apply, such as those for sampling and headers."""

    def __init__(self, endpoint: str) -> None:
        os.environ.setdefault("OTEL_SERVICE_NAME", "kvferry")
        self._provider = TracerProvider(resource=Resource.create())
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvferry")

    def observe(self, event: Event) -> None:
        if not isinstance(event, RequestEnded):
            return

        def at(seconds: float) -> int:
            return int((event.arrived_at + seconds) * 1e9)

        headers = {"traceparent": event.traceparent, "tracestate": event.tracestate}
        caller = TraceContextTextMapPropagator().extract({k: v for k, v in headers.items() if v})
        request = self._tracer.start_span("request", caller, SpanKind.SERVER, start_time=at(0))
        request.set_attributes(
            {
                "gen_ai.response.id": event.request,
                "gen_ai.usage.input_tokens": event.prompt_tokens,
                "gen_ai.usage.output_tokens": event.output_tokens,
                "kvferry.outcome": event.outcome,
                "gen_ai.response.model": event.model,
            }
        )
        if event.tenant:
            request.set_attribute("kvferry.tenant", event.tenant)
        if event.ttft_s is not None:
            request.add_event("first token", timestamp=at(event.ttft_s))
        if event.failed:
            request.set_status(StatusCode.ERROR, event.outcome)
        for attempt in event.attempts:
            facts: dict[str, str | int] = {
                "kvferry.instance": attempt.instance,
                "kvferry.reason": attempt.reason.value,
                "kvferry.reused_tokens": attempt.reused_tokens,
                "kvferry.computed_tokens": attempt.computed_tokens,
            }
            self._tracer.start_span(
                "attempt",
                set_span_in_context(request),
                attributes=facts,
                start_time=at(attempt.began_s),
            ).end(at(attempt.ended_s))
        request.end(at(event.latency_s))

    def close(self) -> None:
        self._provider.shutdown()
