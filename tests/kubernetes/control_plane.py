"""A real etcd, API server, controller manager and scheduler, and their real clients."""

import json
import os
import secrets
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import trustme

from tests.harness.server import wait_for

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "helm" / "kvferry"
TOOLS = ROOT / ".venv-kubernetes"

SERVER = "https://127.0.0.1:6443"
NODE_ADDRESS = "10.244.0.1"
SERVICE_RANGE = "10.96.0.0/24"
WITHIN_S = 600

_CONTROLLERS = (
    "deployment,replicaset,statefulset,endpointslice,serviceaccount,disruption,"
    "persistentvolume-binder"
)


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self._processes = {}
        self._kubeconfig = folder / "kubeconfig"
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "KUBECONFIG": str(self._kubeconfig),
        }

    def start(self):
        folder, token, authority = self.folder, secrets.token_hex(16), trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(folder / "ca.pem")
        certificate.cert_chain_pems[0].write_to_path(cert := folder / "cert.pem")
        certificate.private_key_pem.write_to_path(key := folder / "key.pem")
        (folder / "token").write_text(token)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": SERVER, "certificate-authority": str(folder / "ca.pem")}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.touch(0o600)
        self._kubeconfig.write_text(json.dumps(kubeconfig))
        self.http = httpx.Client(
            base_url=SERVER,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=folder / "ca.pem"),
            timeout=WITHIN_S,
            trust_env=False,
        )

        self._spawn("etcd", TOOLS / "bin/etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
        self._spawn(
            "api-server",
            TOOLS / "bin/kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={NODE_ADDRESS}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            f"--tls-cert-file={cert}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder}/tokens.csv",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={SERVER}",
            "--authorization-mode=RBAC",
            # No controller runs that would lift a new node's taint.
            "--disable-admission-plugins=TaintNodesByCondition",
            # This etcd is too old to tell the cache that it is up to date.
            "--watch-cache=false",
        )
        self.wait_for(self._is_ready)
        alone = f"--kubeconfig={self._kubeconfig}", "--leader-elect=false", "--secure-port=0"
        manager = TOOLS / "bin/kube-controller-manager"
        self._spawn("controllers", manager, *alone, f"--controllers={_CONTROLLERS}")
        self._spawn("scheduler", TOOLS / "bin/kube-scheduler", *alone)

    def start_node(self):
        self._spawn("node", sys.executable, "-m", "tests.kubernetes.node.main", self.folder)

    def stop(self):
        for process in reversed(self._processes.values()):
            process.kill()
            process.wait()

    def wait_for(self, condition):
        """It fails at once if a part of the cluster has ended."""

        def holds():
            for name, process in self._processes.items():
                assert process.poll() is None, (self.folder / f"{name}.log").read_text()[-4000:]
            return condition()

        return wait_for(holds, WITHIN_S)

    def run(self, program, *arguments, input=None):
        return subprocess.run(
            [TOOLS / "bin" / program, *map(str, arguments)],
            env=self._environment,
            input=input,
            capture_output=True,
            text=True,
            check=False,
        )

    def succeed(self, program, *arguments, input=None):
        result = self.run(program, *arguments, input=input)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def kubectl(self, *arguments, input=None):
        return self.succeed("kubectl", *arguments, input=input)

    def list(self, api, namespace, kind):
        """For polling, which kubectl is too slow to start for."""
        return self.http.get(f"/{api}/namespaces/{namespace}/{kind}").json()["items"]

    def _is_ready(self):
        time.sleep(0.2)
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success
        return False

    def _spawn(self, name, *command):
        with (self.folder / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                command, cwd=ROOT, env=self._environment, stdout=log, stderr=log
            )
