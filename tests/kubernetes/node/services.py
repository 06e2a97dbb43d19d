"""Stands in for the cluster's DNS and for kube-proxy, from the real EndpointSlices."""

import asyncio
from contextlib import closing, suppress
from functools import partial
from itertools import count


class Services:
    def __init__(self, api, namespace, hosts):
        self._api, self._namespace, self._hosts = api, namespace, hosts
        self._services, self._slices, self._proxies = {}, {}, {}
        self._turns = count()
        self._write_names()

    async def follow_services(self):
        path = f"/api/v1/namespaces/{self._namespace}/services"
        async for services in self._api.watch(path):
            self._services = services
            for service in services.values():
                name, address = service["metadata"]["name"], service["spec"]["clusterIP"]
                for port in service["spec"]["ports"] if address != "None" else ():
                    if (listen := (address, port["port"])) not in self._proxies:
                        forward = partial(self._forward, name, port["name"])
                        self._proxies[listen] = await asyncio.start_server(forward, *listen)
            self._write_names()

    async def follow_endpoints(self):
        path = f"/apis/discovery.k8s.io/v1/namespaces/{self._namespace}/endpointslices"
        async for slices in self._api.watch(path):
            self._slices = slices
            self._write_names()

    def _ready(self, service):
        """The address of each ready endpoint, and its ports by name."""
        return [
            (endpoint["addresses"][0], {port["name"]: port["port"] for port in one["ports"]})
            for one in self._slices.values()
            if one["metadata"]["labels"]["kubernetes.io/service-name"] == service
            for endpoint in one["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        ]

    def _write_names(self):
        lines = ["127.0.0.1 localhost"]
        for service in self._services.values():
            name, own = service["metadata"]["name"], service["spec"]["clusterIP"]
            addresses = [address for address, _ in self._ready(name)] if own == "None" else [own]
            lines += [f"{address} {name}" for address in addresses]
        (draft := self._hosts.with_suffix(".new")).write_text("\n".join(lines) + "\n")
        draft.replace(self._hosts)

    async def _forward(self, service, port, reader, writer):
        """Like kube-proxy, it tries one endpoint, so a client sees every refused connection."""
        with closing(writer), suppress(OSError):
            if ready := self._ready(service):
                address, ports = ready[next(self._turns) % len(ready)]
                their_reader, their_writer = await asyncio.open_connection(address, ports[port])
                await asyncio.gather(_copy(reader, their_writer), _copy(their_reader, writer))


async def _copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
