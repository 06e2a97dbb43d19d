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
def load(release, undisturbed):
    """Clients that never retry send stream after stream, and each must be whole and right."""
    streams, seeds, is_over = [], count(), threading.Event()

    def client():
        while not is_over.is_set():
            n = next(seeds)
            body = {"prompt": [n % 5] * (n % 7 * 40 + 1), "max_tokens": 10 + n % 9 * 10, "seed": n}
            streams.append(release.stream(**body, **_SAMPLED).finished())

    clients = [release.in_background(client) for _ in range(_CLIENTS)]
    try:
        release.wait_for(lambda: streams or any(one.done() for one in clients))
        yield
    finally:
        is_over.set()
        for one in clients:
            one.result()
    print(f"{len(streams)} requests ran.")
    for stream in streams:
        assert (stream.error, stream.finish) == (None, "length")
        assert stream.tokens == undisturbed.tokens(**stream.body | {"stream": False})


@contextmanager
def long_stream(release, undisturbed, seed=0):
    """A stream that runs from before the block until after it."""
    body = {"prompt": "Once upon a time", "seed": seed, **_SAMPLED}
    stream = release.stream(**body, max_tokens=30_000).until(3)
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


def test_scaling_in_migrates_requests_and_fails_none(release, undisturbed):
    release.upgrade(f"instance.replicas={GPUS}")
    release.wait_until_settled()
    with load(release, undisturbed), long_stream(release, undisturbed) as stream:
        busy = release.pod_of(stream)
        release.kubectl("annotate", "pod", busy, "controller.kubernetes.io/pod-deletion-cost=-1")
        release.upgrade("instance.replicas=2")
        release.wait_until_settled()
        assert busy not in release.pods()
        attempts = stream.summary["attempts"]
        assert [one for one in attempts if one["reason"] == "drain" and one["backend"] == "tcp"]


def test_an_upgrade_to_messages_with_one_more_field_fails_no_request(release, undisturbed):
    """The instances have every GPU, so the rollout must do without a spare one."""
    release.upgrade(f"instance.replicas={GPUS}")
    release.wait_until_settled()
    assert not any(ADDED_FIELD in release.log(pod) for pod in release.pods())
    replace_every_pod(release, undisturbed, lambda: release.upgrade("image.tag=next"))
    assert all(ADDED_FIELD in release.log(pod) for pod in release.pods())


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


def test_with_recreate_an_upgrade_changes_the_model_under_the_same_gateways(release):
    """It comes last, as it leaves one instance."""
    weights = release.cluster.folder / "claims" / "weights"
    (weights / "other").symlink_to("smol")
    gateways = release.pods("gateway").keys()
    release.upgrade("model=/models/other", "instance.replicas=1", "instance.strategy.type=Recreate")
    release.wait_for(lambda: all("/models/other" in release.log(g) for g in gateways))
    release.wait_until_settled()
    assert release.complete(model="/models/other", prompt="a", max_tokens=2)["choices"]
    assert release.pods("gateway").keys() == gateways
