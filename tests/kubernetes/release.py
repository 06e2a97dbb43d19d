"""The chart, installed in the test cluster, and a client for its gateways' Service."""

import base64
import json
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx

from tests.harness.server import Client
from tests.kubernetes.control_plane import CHART, WITHIN_S
from tests.kubernetes.node.main import NAMESPACE

API_KEY = "the-clients-key"
ROLES = "gateway", "scheduler", "instance"

_VALUES = Path(__file__).with_name("values.yaml")
_POLL_S = 0.3


class Release(Client):
    def __init__(self, cluster):
        super().__init__((), "/models/smol", API_KEY, True)
        self.cluster = cluster

    def install(self):
        self.set_tenant("sk-the-first-key")
        self.kubectl("create", "-f", _VALUES.with_name("volumes.yaml"))
        command = "install", "kvferry", CHART, "-f", _VALUES, "--wait", f"--timeout={WITHIN_S}s"
        installing = self.in_background(self.helm, *command)
        self.wait_for(installing.done)
        installing.result()
        service = self.read("service/kvferry-gateway")["spec"]
        self._connect_to(f"http://{service['clusterIP']}:{service['ports'][0]['port']}")
        self.wait_until_settled()

    def set_tenant(self, key):
        tenants = json.dumps({"tenants": [{"name": "search", "key": key}]})
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "clients"}}
        secret["stringData"] = {"api-key": API_KEY, "tenants.yaml": tenants}
        self.cluster.kubectl("-n", NAMESPACE, "apply", "-f", "-", input=json.dumps(secret))

    def upgrade(self, **values):
        given = (f"--set-json={name}={json.dumps(value)}" for name, value in values.items())
        self.helm("upgrade", "kvferry", CHART, "--reuse-values", *given)

    def helm(self, *arguments):
        return self.cluster.succeed("helm", "-n", NAMESPACE, *arguments)

    def kubectl(self, *arguments):
        return self.cluster.kubectl("-n", NAMESPACE, *arguments)

    def read(self, what):
        return json.loads(self.kubectl("get", what, "-o", "json"))

    def secret(self):
        data = self.read("secret/kvferry")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    @cached_property
    def as_admin(self):
        return {"Authorization": f"Bearer {self.secret()['admin-key']}"}

    def get(self, path):
        return self.http.get(f"/admin/{path}", headers=self.as_admin).raise_for_status().json()

    def pods(self, *roles):
        """By name, including those that are terminating."""
        pods = self.cluster.list("api/v1", NAMESPACE, "pods")
        return {pod["metadata"]["name"]: pod for pod in pods if _role(pod) in (roles or ROLES)}

    def staying_pods(self):
        pods = self.pods().items()
        return {name for name, pod in pods if "deletionTimestamp" not in pod["metadata"]}

    def pod_of(self, stream):
        instance = stream.summary["instance"]
        (name,) = (name for name in self.pods("instance") if name in instance)
        return name

    def log(self, pod):
        return (self.cluster.folder / "logs" / pod).read_text()

    def wait_for(self, condition):
        """It fails once any container has crashed, or has outlasted its grace period."""

        def holds():
            time.sleep(_POLL_S)
            result = condition()
            for file in self.cluster.folder.glob("exits/*"):
                assert file.read_text() in ("", "0\n"), f"{file.name}: {self.log(file.name)}"
            return result

        return self.cluster.wait_for(holds)

    def wait_until_rolled_out(self, *roles):
        """Only the wanted pods are left, and all of them are available."""

        def is_done(deployment):
            wanted, status = deployment["spec"]["replicas"], deployment["status"]
            counts = [status.get(name) for name in ("updatedReplicas", "availableReplicas")]
            own = deployment["spec"]["selector"]["matchLabels"].items()
            pods = [pod for pod in self.pods().values() if own <= pod["metadata"]["labels"].items()]
            counts += status.get("replicas"), len(pods)
            is_seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
            return is_seen and set(counts) == {wanted}

        def all_are_done():
            deployments = self.cluster.list("apis/apps/v1", NAMESPACE, "deployments")
            return all(is_done(one) for one in deployments if _role(one) in roles)

        self.wait_for(all_are_done)

    def wait_until_settled(self):
        """Kubernetes has finished, and kvferry knows of exactly its pods."""
        self.wait_until_rolled_out(*ROLES)

        def knows_all():
            with suppress(httpx.HTTPError):
                status = self.get("instances")
                known = status["instances"] + status["gateways"] + status["standby_schedulers"]
                known = [one["id"][2:].rpartition("-")[0] for one in [*known, status["scheduler"]]]
                return sorted(known) == sorted(self.pods())

        self.wait_for(knows_all)


def _role(resource):
    return resource["metadata"]["labels"]["app.kubernetes.io/component"]
