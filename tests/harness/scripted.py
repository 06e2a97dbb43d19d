"""An upstream that recites the tokens it is given, and a server in front of it.

It runs as `python -m tests.harness.scripted MODE PORT FOLDER`. In the mode `ids` it speaks as
SGLang does, and in the mode `text` as a server with only OpenAI's completions. `Upstream.control`
reads and sets its `State`.
"""

import asyncio
import json
import re
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web
from tokenizers import Tokenizer

_SPECIAL_TOKEN_TRIAL = r" one(\S+) two(?: one\1 two)* one"
"""With this prompt, a server finds out whether special tokens reach it. A model repeats it."""


def scripted(mode, folder):
    from tests.harness.upstream import (
        Upstream,  # slow to import, and the upstream has no use for it
    )

    command, root = [sys.executable, "-m", __name__, mode], Path(__file__).parents[2]
    return Upstream(lambda port: [*command, port, folder], cwd=root)


@contextmanager
def serving(family, *flags, context=16384, **options):
    """The server is told nothing about the family but its folder."""
    from tests.harness.upstream import remote

    with tempfile.TemporaryDirectory() as folder:
        tokenizer, upstream = family.save(folder, context), scripted("ids", folder)
        with remote([upstream], *flags, model=folder, **options) as server:
            server.family, server.tokenizer, server.upstream = family, tokenizer, upstream
            yield server


def recite(server, *messages):
    """The next requests get these `(reasoning, text, calls)`, as the template writes them."""
    scripts = [server.family.output(server.tokenizer, message) for message in messages]
    server.upstream.control(scripts=scripts, prompts=[])


def prompts_of(server):
    """The text of each since `recite`."""
    return [server.tokenizer.decode(prompt) for prompt in server.upstream.control()["prompts"]]


def message_of(choice):
    """The `(reasoning, text, calls)` of one of the official client's choices."""
    message = choice.message
    functions = [call.function for call in message.tool_calls or ()]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    return getattr(message, "reasoning", ""), message.content or "", calls


def said_by(mode, tokenizer, script, count):
    """What has been sent after that many tokens. Text has no half character and no stop token."""
    if mode == "ids":
        return script[:count]
    text = tokenizer.decode(script[:-1][:count], skip_special_tokens=False)
    return text.rstrip("\N{REPLACEMENT CHARACTER}")


@dataclass
class State:
    scripts: list[list[int]] = field(default_factory=lambda: [[0]])
    """Each request takes one, and the last is never used up. Each ends with a stop token."""
    step: int = 1
    """The tokens in an event, or the characters."""
    hangs: bool = False
    """Whether a stream falls silent after as many tokens as its seed says."""
    hangs_after: list[int] = field(default_factory=list)
    """Each request takes one in place of its seed, which not every API has."""
    prompt_length: int | None = None
    """Whatever a prompt has beyond this was said by another upstream, and isn't said again."""
    prompts: list = field(default_factory=list)
    """Those that it was sent."""


class Reciter:
    def __init__(self, mode, folder):
        self._mode, self._state = mode, State()
        self._tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))

    def routes(self):
        return [
            web.post("/generate" if self._mode == "ids" else "/v1/completions", self._generate),
            web.get("/v1/models", self._models),
            web.post("/control", self._control),
        ]

    async def _models(self, _):
        owner = "sglang" if self._mode == "ids" else "openai"
        return web.json_response({"data": [{"id": "theirs", "owned_by": owner}]})

    async def _control(self, request):
        vars(self._state).update(await request.json())
        return web.json_response(vars(self._state))

    async def _generate(self, request):
        body, state = await request.json(), self._state
        if self._mode == "ids":
            prompt, seed = body["input_ids"], body["sampling_params"]["sampling_seed"]
        else:
            prompt, seed = body["prompt"], body["seed"]
        state.prompts.append(prompt)
        script = state.scripts.pop(0) if state.scripts[1:] else state.scripts[0]
        cut = state.hangs_after.pop(0) if state.hangs_after else seed
        said = said_by(self._mode, self._tokenizer, script, cut if state.hangs else len(script))
        if self._mode == "text" and (trial := re.fullmatch(_SPECIAL_TOKEN_TRIAL, prompt)):
            said = trial[1]
        rest = said[len(prompt) - (state.prompt_length or len(prompt)) :]

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            for start in range(0, len(rest), state.step):
                new = rest[start : start + state.step]
                await response.write(self._event(new, start + len(new), None))
            if state.hangs:
                await asyncio.Event().wait()
            await response.write(self._event(rest[:0], len(rest), "stop") + b"data: [DONE]\n\n")
        return response

    def _event(self, new, count, reason):
        if self._mode == "ids":
            meta = {"completion_tokens": count, "finish_reason": reason and {"type": reason}}
            event = {"output_ids": new, "meta_info": meta}
        else:
            event = {"choices": [{"text": new, "finish_reason": reason}]}
        return f"data: {json.dumps(event)}\n\n".encode()


if __name__ == "__main__":
    mode, port, folder = sys.argv[1:]
    app = web.Application()
    app.add_routes(Reciter(mode, folder).routes())
    web.run_app(app, host="127.0.0.1", port=int(port), backlog=1024, print=None)
