"""An instance's host, with a compiler that each test holds up and releases."""

import asyncio
import tempfile
import threading
from collections import Counter
from contextlib import asynccontextmanager

from msgspec.structs import replace

from kvferry.engines.plan import DeviceAssignment
from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.engine import SimEngine
from kvferry.engines.sim.profile import Profile
from kvferry.instance.config import InstanceConfig
from kvferry.instance.settings import InstanceSettings
from kvferry.instance.step_host import StepHost
from kvferry.kv.store.settings import StoreSettings
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.protocol.actions import Send
from kvferry.protocol.messages import VERSION, Hello, Output, Release, Run
from kvferry.protocol.types import EVERY_ABILITY, Context, SamplingParams, Unit
from kvferry.rpc.auth import Secret
from kvferry.rpc.config import RpcConfig
from kvferry.rpc.settings import LinkSettings
from kvferry.rpc.transport import Transport


class HeldUp(SimEngine):
    def __init__(self):
        super().__init__(Profile(kv_blocks=64), 100, EngineSettings())
        self.capacity = replace(self.capacity, abilities=EVERY_ABILITY)
        self.begun, self.go_on = [], threading.Event()

    def compile_grammar(self, grammar, output):
        self.begun.append(grammar)
        if grammar == "large":
            self.go_on.wait()
        return grammar


class Gateway:
    def __init__(self):
        self.transport = Transport(Hello(VERSION, "", "g"), self, print, LinkSettings(), Secret())
        self.tokens = Counter()

    def handle(self, sender, message, now):
        for delta in message.deltas if isinstance(message, Output) else ():
            self.tokens[delta.attempt] += len(delta.tokens)
        return []

    def run(self, attempt, grammar=None):
        context = Context(f"r{attempt}", attempt, b"", [attempt] * 3, 0, None)
        self.transport.perform([Send("i", Run(context, 3, SamplingParams(5, grammar=grammar), 0))])

    async def finish(self, attempt):
        await until(lambda: self.tokens[attempt] == 5)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


@asynccontextmanager
async def serving(engine):
    folder = tempfile.TemporaryDirectory()
    rpc = RpcConfig("i", "", LinkSettings(), Secret(), folder=folder.name)
    settings = InstanceSettings(), TransferSettings(), StoreSettings()
    config = InstanceConfig(rpc, None, DeviceAssignment(), Unit(), 0, *settings, observe=False)
    instance, gateway, is_up = StepHost(config, engine, print), Gateway(), asyncio.Event()

    async def serve():
        with folder:
            async with instance.serving():
                is_up.set()
                await asyncio.Event().wait()

    async with asyncio.TaskGroup() as tasks:
        server = tasks.create_task(serve())
        await is_up.wait()
        instance.transport.join(gateway.transport)
        try:
            yield gateway
        finally:
            engine.go_on.set()
            server.cancel()


def test_other_streams_finish_while_a_grammar_compiles():
    async def story():
        async with serving(engine := HeldUp()) as gateway:
            gateway.run(1, "large")
            await until(lambda: engine.begun)
            gateway.run(2)
            gateway.run(3, "small")
            await gateway.finish(2)
            await gateway.finish(3)
            assert not gateway.tokens[1]
            engine.go_on.set()
            await gateway.finish(1)

    asyncio.run(story())


def test_a_grammar_whose_request_is_cancelled_before_its_turn_is_never_compiled():
    async def story():
        async with serving(engine := HeldUp()) as gateway:
            for attempt in range(20):
                gateway.run(attempt, "large")
            await until(lambda: len(engine.begun) == 4)
            gateway.transport.perform([Send("i", Release(attempt)) for attempt in range(20)])
            gateway.run(20)
            await gateway.finish(20)
            engine.go_on.set()
            gateway.run(21, "small")
            await gateway.finish(21)
            assert engine.begun == [*["large"] * 4, "small"]
            assert set(gateway.tokens) == {20, 21}

    asyncio.run(story())
