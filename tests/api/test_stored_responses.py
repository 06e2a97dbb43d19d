"""Stored and background responses, at one gateway."""

import gc
import sqlite3
from contextlib import closing

import openai
import pytest

from kvferry.gateway.api.stored.history import History
from tests.harness.background import BackgroundStream, background_body, events_of
from tests.harness.in_process import InProcessServer
from tests.harness.server import wait_for

KEY, OTHER_KEY = "first-secret-key", "second-secret-key"
SHORT = {"model": "", "max_output_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("responses")


@pytest.fixture(scope="module")
def server(sim_flags, folder):
    store = "--response-store", f"sqlite:{folder}/db", "--response-store-bytes", 1 << 20
    keys = "--api-key", KEY, "--api-key", OTHER_KEY
    limits = "--instances", 1, "--max-held-bytes", 200_000
    with InProcessServer(*sim_flags, *store, *keys, *limits, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def responses(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client.responses


def stored_bytes(folder):
    with closing(sqlite3.connect(folder / "db")) as connection:
        return "\n".join(connection.iterdump()).encode(), b"".join(
            data for (data,) in connection.execute("SELECT data FROM parts")
        )


def test_a_response_is_retrieved_as_it_was_sent_until_it_is_deleted(responses):
    whole = responses.create(input="Hi", **SHORT)
    *_, last = responses.create(input="Hi", stream=True, **SHORT)
    for made in (whole, last.response):
        assert responses.retrieve(made.id).to_dict() == made.to_dict()
        responses.delete(made.id)
        for gone in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                gone(made.id)


def test_a_chain_and_references_give_the_prompt_of_the_whole_history(responses):
    first = responses.create(input="One", instructions="These aren't inherited.", **SHORT)
    second = responses.create(input="Two", previous_response_id=first.id, **SHORT)
    one, two, three = ({"role": "user", "content": text} for text in ("One", "Two", "Three"))
    history = [one, *first.output, two, *second.output, three]
    resent = responses.create(input=history, store=False, **SHORT)
    history[1] = {"type": "item_reference", "id": first.output[0].id}
    referring = responses.create(input=history, **SHORT)
    responses.delete(first.id)
    chained = responses.create(input="Three", previous_response_id=second.id, **SHORT)
    for one in (referring, chained):
        assert one.output_text == resent.output_text
        assert one.usage.input_tokens == resent.usage.input_tokens
    items = list(responses.input_items.list(chained.id, limit=2, order="asc"))
    texts = ["One", first.output_text, "Two", second.output_text, "Three"]
    assert [item.content[0].text for item in items] == texts
    assert list(responses.input_items.list(chained.id)) == items[::-1]


def test_a_tools_screenshots_dont_add_up_in_a_chain(responses):
    screenshot = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * (2 << 20)}
    turn = [
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [screenshot]},
    ]
    question = {"role": "user", "content": "Look."}
    first = responses.create(input=[question, *turn], **SHORT)
    chained = responses.create(input=turn, previous_response_id=first.id, **SHORT)
    resent = responses.create(input=[question, *turn, *first.output, *turn], store=False, **SHORT)
    assert chained.output_text == resent.output_text
    assert chained.usage.input_tokens == resent.usage.input_tokens


def test_only_its_own_key_reaches_a_response_and_no_key_is_stored(server, responses, folder):
    stream = BackgroundStream(server, background_body(5000)).until(5)
    made, other = responses.create(input="Hi", **SHORT), {"Authorization": f"Bearer {OTHER_KEY}"}
    for route in ("GET ", "GET ?stream=true", "GET /input_items", "POST /cancel", "DELETE "):
        method, rest = route.split(" ")
        reply = server.http.request(method, f"/v1/responses/{stream.id}{rest}", headers=other)
        assert reply.status_code == 404
    with pytest.raises(openai.BadRequestError, match=r"previous response .* isn't stored"):
        responses.create(input="Hi", previous_response_id=made.id, extra_headers=other, **SHORT)
    with pytest.raises(openai.NotFoundError):
        responses.create(input=[{"id": made.output[0].id}], extra_headers=other, **SHORT)
    assert not any(KEY.encode() in part for part in stored_bytes(folder))
    responses.delete(stream.id)
    stream.broken()
    server.wait_until_idle(instances=1)


def test_what_is_not_to_be_stored_leaves_nothing(responses, folder):
    before = stored_bytes(folder)
    made = responses.create(input="Hi", store=False, **SHORT)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(made.id)
    with pytest.raises(openai.BadRequestError, match="needs store"):
        responses.create(input="Hi", store=False, background=True, **SHORT)
    assert stored_bytes(folder) == before


def test_a_background_response_can_be_polled_and_joined_at_any_event(responses):
    expected = responses.create(input="Hi", **SHORT)
    queued = responses.create(input="Hi", background=True, **SHORT)
    assert queued.status == "queued"
    wait_for(lambda: responses.retrieve(queued.id).status == expected.status)
    assert responses.cancel(queued.id).output_text == expected.output_text
    events = list(responses.retrieve(queued.id, stream=True))
    assert events[-1].response == responses.retrieve(queued.id)
    for after in range(len(events) + 1):
        rest = responses.retrieve(queued.id, stream=True, starting_after=after)
        assert list(rest) == events[after + 1 :]


def test_cancelling_ends_a_background_response_and_its_streams(server, responses):
    stream = BackgroundStream(server, background_body(5000)).until(10)
    assert responses.retrieve(stream.id).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="still in progress"):
        responses.create(input="Hi", previous_response_id=stream.id, **SHORT)
    assert responses.cancel(stream.id).status == responses.cancel(stream.id).status == "cancelled"
    events = stream.finished(server).events
    assert events[-1]["response"]["status"] == "cancelled"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    server.wait_until_idle(instances=1)


def test_a_response_in_the_foreground_ends_with_its_client(server, responses):
    body = background_body(5000, background=False, stream=True)
    with server.http.stream("POST", "/v1/responses", json=body) as reply:
        id = next(events := events_of(reply))["response"]["id"]
        with pytest.raises(openai.BadRequestError, match="Only a background"):
            responses.cancel(id)
        next(events)
    wait_for(lambda: responses.retrieve(id).status == "cancelled")


def test_background_responses_count_against_the_gateways_memory(server, responses):
    replies = [server.http.post("/v1/responses", json=background_body(5000)) for _ in range(20)]
    assert (replies[0].status_code, replies[-1].json()["error"]["code"]) == (200, "memory_full")
    for reply in replies:
        if reply.is_success:
            responses.delete(reply.json()["id"])
    assert responses.create(input="Hi", **SHORT).output_text
    server.wait_until_idle(instances=1)


def test_a_loaded_history_is_freed_without_a_garbage_collection(responses):
    def histories():
        return sum(type(one) is History for one in gc.get_objects())

    first = responses.create(input=[{"role": "user", "content": "Hi", "id": "x" * 70_000}], **SHORT)
    gc.collect()
    gc.disable()
    try:
        responses.create(input="More", previous_response_id=first.id, **SHORT)
        with pytest.raises(openai.NotFoundError):
            responses.create(input="More", previous_response_id=first.id, model="unknown")
        wait_for(lambda: not histories(), within_s=10)
    finally:
        gc.enable()


def test_a_full_store_fails_only_what_needs_it(responses):
    kept = responses.create(input="Hi", **SHORT)
    large = [{"role": "user", "content": "Hi", "id": "x" * (1 << 20)}]
    with pytest.raises(openai.InternalServerError, match="response-store-bytes") as refusal:
        responses.create(input=large, **SHORT)
    assert refusal.value.status_code == 503
    assert responses.create(input=large, store=False, **SHORT).output_text == kept.output_text
    assert responses.retrieve(kept.id) == kept


@pytest.mark.parametrize(
    "rest", ["?stream=maybe", "?starting_after=x", "/input_items?limit=0", "/input_items?after=x"]
)
def test_a_bad_query_is_refused(server, responses, rest):
    made = responses.create(input="Hi", **SHORT)
    assert server.http.get(f"/v1/responses/{made.id}{rest}").status_code == 400
