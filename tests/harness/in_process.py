"""A server that runs on a thread of the tests' own process. Its instances are real processes."""

import asyncio
import gc
import io
import logging
import os
import signal
import sys
import threading
from concurrent.futures import Future
from contextlib import ExitStack

import uvloop

from kvferry.__main__ import make_parser
from kvferry.cli.serve import load_models, make_server
from tests.harness.server import Client, wait_for
from tests.models import SMOL


class InProcessServer(Client):
    """It takes the flags of `kvferry serve`, and shares the libraries that are already imported."""

    def __init__(self, *flags, model=SMOL, key=None, verify=True):
        super().__init__(flags, model, key, verify)
        self.pid = os.getpid()
        self._log, self._ready, self._ended = io.StringIO(), threading.Event(), Future()

    def __enter__(self):
        with ExitStack() as stack:
            stack.callback(lambda: print(self.log))
            self._capture_log(stack)
            _restore_process_afterwards(stack)
            args = make_parser("serve").parse_args(self._arguments)
            self._server = make_server(*load_models(args, os.environ))
            self._loop = uvloop.new_event_loop()
            threading.Thread(target=self._run, daemon=True).start()
            stack.callback(self._stop_at_once)
            wait_for(lambda: self._ready.is_set() or self._ended.done(), within_s=280)
            self._connect_to(self._server.url)
            assert not self._ended.done(), self.log
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    @property
    def log(self):
        return self._log.getvalue()

    @property
    def supervisor(self):
        return self._server.supervisor

    def stop(self):
        """Do what SIGTERM does."""
        self._loop.call_soon_threadsafe(self._server.stop)

    def _stop_at_once(self):
        if not self._ended.done():
            self._loop.call_soon_threadsafe(lambda: (self._server.stop(), self._server.stop()))
        self._ended.result(120)

    def _run(self):
        async def when_ready():
            self._ready.set()

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._server.run(when_ready))
        except Exception as error:  # noqa: BLE001  The test's thread raises it.
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    def _capture_log(self, stack):
        logger, handler = logging.getLogger("kvferry"), logging.StreamHandler(self._log)
        handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logging.root.removeHandler, handler)
        logger.setLevel(logging.INFO)
        logging.root.addHandler(handler)


def _restore_process_afterwards(stack):
    """A server tunes the interpreter for itself, which must not reach later tests."""
    stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    stack.callback(sys.setswitchinterval, sys.getswitchinterval())
    stack.callback(gc.set_threshold, *gc.get_threshold())
    stack.callback(gc.unfreeze)
