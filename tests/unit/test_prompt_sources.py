"""Every prompt token is counted once, under the place that its KV came from."""

from prometheus_client.parser import text_string_to_metric_families

from kvferry.observe.prometheus import Prometheus
from kvferry.protocol.events import RequestEnded


def sources(*requests):
    prometheus = Prometheus()
    for ttft_s, reused in requests:
        ended = RequestEnded("r", "stop", 1000, 1, ttft_s, 1, None, [], 0, None, None, reused)
        prometheus.observe(ended)
    return {
        sample.labels["source"]: sample.value
        for family in text_string_to_metric_families(prometheus.text().decode())
        for sample in family.samples
        if sample.name == "kvferry_prompt_tokens_by_source_total"
    }


def test_what_no_tier_had_was_computed():
    reused = {"device": 10, "host": 20, "peer": 30, "store": 40}
    assert sources((0.1, reused), (0.1, {})) == reused | {"compute": 1900}


def test_a_request_that_had_no_token_counts_nothing():
    every = "device", "host", "peer", "store", "compute"
    assert sources((None, {"device": 10})) == dict.fromkeys(every, 0)
