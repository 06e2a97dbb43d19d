"""What Kubernetes does to pods all day, under load. The tests share one release."""

import threading
from contextlib import contextmanager
from itertools import count

from tests.kubernetes.images import ADDED_FIELD
from tests.kubernetes.node.main import GPUS, NAMESPACE, NODE
from tests.kubernetes.release import ROLES

_CLIENTS = 4
_SAMPLED = {"temperature": 1, "ignore_eos": True}


@contextmanager
def clients(release, bodies):
    """Each sends stream after stream, and never retries. Every stream must be whole."""
    streams, numbers, is_over = [], count(), threading.Event()

    def client(body):
        while not is_over.is_set():
            streams.append(release.stream(**body(next(numbers)), **_SAMPLED).finished())

    running = [release.in_background(client, body) for body in bodies]
    try:
        release.wait_for(lambda: streams or any(one.done() for one in running))
        yield streams
    finally:
        is_over.set()
        for one in running:
            one.result()
    print(f"{len(streams)} requests ran.")
    for stream in streams:
        assert (stream.error, stream.finish) == (None, "length")


@contextmanager
def load(release, undisturbed):
    def body(n):
        return {"prompt": [n % 5] * (n % 7 * 40 + 1), "max_tokens": 10 + n % 9 * 10, "seed": n}

    with clients(release, [body] * _CLIENTS) as streams:
        yield
    for stream in streams:
        assert stream.tokens == undisturbed.tokens(**stream.body | {"stream": False})


@contextmanager
def long_stream(release, undisturbed, **model):
    """A stream that runs from before the block until after it."""
    body = {"prompt": "Once upon a time", "seed": 0, **_SAMPLED}
    stream = release.stream(**body, **model, max_tokens=30_000).until(3)
    try:
        yield stream
        stream.until(len(stream.tokens) + 10)
    finally:
        stream.leave()
    assert stream.error is None
    assert stream.tokens == undisturbed.tokens(**body, max_tokens=len(stream.tokens))


def replace_every_pod(release, undisturbed, begin):
    """The long stream's old gateway waits for it, while all the other pods are replaced."""
    before, secret = release.pods(), release.secret()
    with load(release, undisturbed):
        with long_stream(release, undisturbed):
            begin()
            release.wait_until_rolled_out("scheduler", "instance")
        release.wait_until_settled()
    after = release.pods()
    assert len(after) == len(before)
    assert not after.keys() & before.keys()
    assert release.secret() == secret


def test_one_install_gives_two_of_each_role_behind_their_keys(release):
    assert [len(release.pods(role)) for role in ROLES] == [2, 2, 2]
    assert len(release.tokens(prompt="Hello", max_tokens=4, ignore_eos=True)) == 4
    assert release.http.get("/v1/models", headers={"Authorization": "none"}).status_code == 401
    assert release.http.get("/admin/instances").status_code == 401


def test_restarting_every_deployment_fails_no_request_and_loses_no_response(release, undisturbed):
    body = {"input": "Hello", "max_output_tokens": 16}
    stored = release.http.post("/v1/responses", json=body).raise_for_status().json()
    replace_every_pod(
        release, undisturbed, lambda: release.kubectl("rollout", "restart", "deployment")
    )
    assert release.http.get(f"/v1/responses/{stored['id']}").json()["output"] == stored["output"]


def test_deleting_the_leader_a_gateway_and_a_busy_instance_fails_no_request(release, undisturbed):
    leader = release.get("instances")["scheduler"]["id"]
    doomed = [pod for pod in release.pods("scheduler") if pod in leader]
    doomed.append(min(release.pods("gateway")))
    with load(release, undisturbed):
        with long_stream(release, undisturbed) as stream:
            doomed.append(release.pod_of(stream))
            release.kubectl("delete", "pod", *doomed, "--wait=false")
            release.wait_until_rolled_out("scheduler", "instance")
        release.wait_until_settled()
    assert len(doomed) == 3
    assert not release.pods().keys() & doomed


def test_a_budget_lets_evictions_take_one_instance_at_a_time(release, undisturbed):
    def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{pod}/eviction"
        return release.cluster.http.post(path, json=eviction)

    first, second, *_ = release.pods("instance")
    release.kubectl("cordon", NODE)  # So that no replacement becomes ready in between.
    try:
        with load(release, undisturbed):
            release.wait_for(lambda: evict(first).is_success)
            release.wait_for(lambda: first not in release.pods())
            assert "disruption budget" in evict(second).text
    finally:
        release.kubectl("uncordon", NODE)
    release.wait_until_settled()


def test_an_edit_of_the_tenants_secret_reaches_the_running_gateways(release):
    def status(key):
        return release.http.get(
            "/v1/models", headers={"Authorization": f"Bearer {key}"}
        ).status_code

    gateways = release.pods("gateway").keys()
    assert [status("sk-the-first-key"), status("sk-the-second-key")] == [200, 401]
    release.set_tenant("sk-the-second-key")
    release.wait_for(lambda: all("Reloaded" in release.log(pod) for pod in gateways))
    assert [status("sk-the-first-key"), status("sk-the-second-key")] == [401, 200]


def test_an_upgrade_of_the_image_and_of_one_models_weights_fails_no_request(release, undisturbed):
    """The instances have every GPU, and in the new image every message has one more field."""
    other = {"name": "other", "model": "/models/smol", "adapters": {"sql": "/models/sql"}}
    tuned = {"model": "/models/tuned", "adapters": {"sql": "/models/sql-tuned"}}
    first_pods = release.pods()
    release.upgrade(models=[other])
    release.wait_until_settled()
    assert first_pods.keys() < release.pods().keys()
    assert len(release.pods("instance")) == GPUS
    assert not any(ADDED_FIELD in release.log(pod) for pod in release.pods())
    mine = {"lora_name": "mine", "lora_path": "/models/mine", "model": "other"}
    release.http.post(
        "/v1/load_lora_adapter", json=mine, headers=release.as_admin
    ).raise_for_status()

    def body(n):
        return {
            "model": ("other", "sql", "mine")[n % 3],
            "prompt": "Hi",
            "max_tokens": 12,
            "seed": 0,
        }

    def calm_answers():
        streams = [release.stream(**body(n), **_SAMPLED) for n in range(3)]
        return {(stream.body["model"], *stream.finished().tokens) for stream in streams}

    def upgrade():
        """The last instance of the old weights can hand this stream to nobody."""
        old = release.pods("instance").keys() - first_pods.keys()
        with long_stream(release, undisturbed, model="other"):
            release.upgrade(image={"tag": "next"}, models=[other | tuned])
            release.wait_for(lambda: not old & release.staying_pods())

    before = calm_answers()
    with clients(release, [body] * 2) as streams:
        replace_every_pod(release, undisturbed, upgrade)
    after = calm_answers()
    assert len(before | after) == 6
    assert {(stream.body["model"], *stream.tokens) for stream in streams} == before | after
    assert all(ADDED_FIELD in release.log(pod) for pod in release.pods())


def test_scaling_in_migrates_requests_and_fails_none(release, undisturbed):
    """It comes last, as it leaves the first model one instance."""
    with load(release, undisturbed), long_stream(release, undisturbed) as stream:
        busy = release.pod_of(stream)
        release.kubectl("annotate", "pod", busy, "controller.kubernetes.io/pod-deletion-cost=-1")
        release.upgrade(instance={"replicas": 1})
        release.wait_until_settled()
        assert busy not in release.pods()
        attempts = stream.summary["attempts"]
        assert [one for one in attempts if one["reason"] == "drain" and one["backend"] == "tcp"]
