"""The node's client for the API server."""

import json
import ssl
from http import HTTPStatus

import aiohttp

from tests.kubernetes.control_plane import SERVER


class Api:
    def __init__(self, folder):
        context = ssl.create_default_context(cafile=folder / "ca.pem")
        self._session = aiohttp.ClientSession(
            SERVER,
            headers={"Authorization": f"Bearer {(folder / 'token').read_text()}"},
            connector=aiohttp.TCPConnector(ssl=context),
            timeout=aiohttp.ClientTimeout(),
        )

    async def call(self, method, path, body=None):
        """None if the object isn't there."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        async with self._session.request(method, path, json=body, headers=headers) as response:
            if response.status == HTTPStatus.NOT_FOUND:
                return None
            assert response.ok, await response.text()
            return await response.json()

    async def watch(self, path):
        """Yields all of the objects by their uid, at first and after each change."""
        while True:
            listed = await self.call("GET", path)
            objects = {item["metadata"]["uid"]: item for item in listed["items"]}
            yield objects
            query = {"watch": "true", "resourceVersion": listed["metadata"]["resourceVersion"]}
            async with self._session.get(path, params=query) as response:
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        break
                    objects[uid := event["object"]["metadata"]["uid"]] = event["object"]
                    if event["type"] == "DELETED":
                        del objects[uid]
                    yield objects
