"""Turns a pod's spec into a bubblewrap command, with its environment, user and volumes."""

import base64
import json
import re
import tempfile
from functools import reduce
from pathlib import Path

_SYSTEM = "/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/ssl"
_RESOLVER = {"nsswitch.conf": "hosts: files\n", "host.conf": "multi on\n"}


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda found: variables.get(found[1], found[0]), text)


class Container:
    """An image is an entry of images.json: host folders to show, and default variables."""

    def __init__(self, api, folder, pod):
        self._api, self._folder, self._pod = api, folder, pod
        (self.spec,) = pod["spec"]["containers"]
        self._name = pod["metadata"]["name"]
        self._own = folder / "pods" / pod["metadata"]["uid"]
        self._image = json.loads((folder / "images.json").read_text())[self.spec["image"]]

    async def command(self):
        """Its arguments and its environment."""
        pod, spec, variables = self._pod["spec"], self.spec, await self._variables()
        security = pod["securityContext"] | spec["securityContext"]
        sandbox = [
            *("--unshare-user", "--uid", security["runAsUser"], "--gid", security["runAsGroup"]),
            *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", self._name),
            *("--cap-drop", "ALL", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"),
            *("--ro-bind", self._folder / "names", "/run/names"),
            *("--symlink", "/run/names/hosts", "/etc/hosts", "--chdir", "/"),
        ]
        if not pod.get("shareProcessNamespace"):
            sandbox.append("--as-pid-1")
        self._own.mkdir(parents=True, exist_ok=True)
        for name, text in _RESOLVER.items():
            (self._own / name).write_text(text)
            sandbox += "--ro-bind", self._own / name, f"/etc/{name}"
        await self.write_secrets()
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        for mount in spec["volumeMounts"]:
            assert "subPath" not in mount
            source = self._volume(volumes[mount["name"]])
            sandbox += (
                "--ro-bind" if mount.get("readOnly") else "--bind",
                source,
                mount["mountPath"],
            )
        for inside, outside in ({path: path for path in _SYSTEM} | self._image["folders"]).items():
            sandbox += "--ro-bind-try", outside, inside
        if security.get("readOnlyRootFilesystem"):
            sandbox += "--remount-ro", "/"
        words = [expand(word, variables) for word in spec["command"] + spec["args"]]
        return [*map(str, sandbox), "--", *words], self._image["env"] | variables

    async def write_secrets(self):
        """As the kubelet does: each file is a link through `..data`, which is swapped at once."""
        for volume in (one for one in self._pod["spec"]["volumes"] if "secret" in one):
            data = await self._secret(volume["secret"]["secretName"])
            files = Path(tempfile.mkdtemp(prefix="..", dir=(folder := self._volume(volume))))
            for item in volume["secret"]["items"]:
                (files / item["path"]).write_bytes(data[item["key"]])
                if not (link := folder / item["path"]).is_symlink():
                    link.symlink_to(f"..data/{item['path']}")
            (folder / "..next").symlink_to(files.name)
            (folder / "..next").replace(folder / "..data")

    async def _variables(self):
        variables = {}
        for variable in self.spec.get("env", ()):
            match variable.get("valueFrom"):
                case None:
                    value = expand(variable.get("value", ""), variables)
                case {"fieldRef": {"fieldPath": path}}:
                    value = reduce(dict.__getitem__, path.split("."), self._pod)
                case {"secretKeyRef": {"name": name, "key": key}}:
                    value = (await self._secret(name))[key].decode()
                case source:
                    raise NotImplementedError(source)
            variables[variable["name"]] = value
        return variables

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            folder = self._folder / "claims" / claim["claimName"]
        elif "emptyDir" in volume or "secret" in volume:
            folder = self._own / volume["name"]
        else:
            raise NotImplementedError(volume)
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o2777)  # As the kubelet leaves an emptyDir under an fsGroup.
        return folder

    async def _secret(self, name):
        namespace = self._pod["metadata"]["namespace"]
        secret = await self._api.call("GET", f"/api/v1/namespaces/{namespace}/secrets/{name}")
        return {key: base64.b64decode(value) for key, value in secret["data"].items()}
