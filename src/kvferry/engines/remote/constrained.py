"""JSON and forced calls, on a server that can only hold a whole completion to a JSON Schema.

An answer takes several requests: one for any reasoning, short ones to let the model choose, and
one for the JSON. The markup between them is ours. Where a job stands is read from its tokens.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvferry.engines.remote.dialects import Json
from kvferry.engines.remote.upstream import Upstream
from kvferry.engines.stream_engine import Job, JobEvent, OnJobEvent, Produced, Reused
from kvferry.protocol.errors import RefusalError
from kvferry.protocol.types import FinishReason, JsonBranch, JsonForm, Logprobs

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_SPARE_TOKENS = 4
"""Extra tokens for quotes and spaces, in a short request."""
_LEFT_SCHEMA = (
    "This answer had to go on without its schema, since no upstream can take one up halfway, "
    "and the model then left the schema. Send the request again."
)


class _FinishedError(Exception):
    """The answer has ended, and its finish has been reported."""


class ConstrainedJob:
    def __init__(
        self,
        upstream: Upstream,
        job: Job,
        form: JsonForm,
        on_event: OnJobEvent,
        tokenizer: Callable[[], "LLTokenizer"],
    ) -> None:
        self._upstream = upstream
        self._codec = upstream.codec
        self._job = job
        self._form = form
        self._on_event = on_event
        self._tokenizer = tokenizer
        self._output = job.tokens[job.prompt_tokens :]
        self._stops = job.sampling.stop_token_ids
        self._requests = 0
        self._known_tokens = job.known_tokens
        self._closer = self._codec.markup(form.reasoning_closer)

    async def run(self) -> None:
        try:
            start = await self._reason()
            branch = self._branch_at(start) or await self._choose()
            if len(self._output) == start:
                self._write(branch.opener)
            start += len(self._codec.markup(branch.opener))
            if self._codec.text(self._output[start:]).strip():
                await self._continue_json(branch, start)
            else:
                await self._start_json(branch, start)
        except _FinishedError:
            pass

    async def _reason(self) -> int:
        """Returns where in the output the answer starts."""
        form, output = self._form, self._output
        opener = self._codec.markup(form.reasoning_opener)
        if opener and not output and await self._would_say((form.reasoning_opener,)):
            self._write(form.reasoning_opener)
        if not self._closer or output[: len(opener)] != opener:
            return 0
        ends = (n for n in range(len(output) + 1) if self._past_closer(output, n) is not None)
        if (end := next(ends, None)) is None:
            await self._think()
            end = len(output)
        gap = "\n\n" if form.reasoning_closer.startswith("</") else ""  # as their templates have
        if end == len(output):
            self._write(gap)
        return end + len(self._codec.markup(gap))

    async def _think(self) -> None:
        window = len(self._form.reasoning_closer)
        async with aclosing(self._tokens()) as tokens:
            async for token, logprobs in tokens:
                if token in self._stops:
                    break
                tail = [*self._output[-window:], token]
                if past := self._past_closer(tail, len(tail)):
                    self._write(self._codec.text_of(token).removesuffix(past))
                else:
                    self._emit([token], logprobs)
                if past is not None:
                    return
        self._write(self._form.reasoning_closer)  # The model would have stopped with no answer.

    def _past_closer(self, tokens: list[int], end: int) -> str | None:
        """If the reasoning is closed by `end`, the text that follows."""
        closer, first = self._form.reasoning_closer, self._closer[0]
        tail = tokens[max(0, end - len(closer)) : end]
        if self._upstream.takes_ids and first in self._codec.markers and first not in tail:
            return None  # Spelt out, it is only text.
        _, found, past = self._codec.text(tail).partition(closer)
        return past if found else None

    def _branch_at(self, start: int) -> JsonBranch | None:
        if not (rest := self._output[start:]):
            return None
        for branch in sorted(self._form.branches, key=lambda one: -len(one.opener)):
            if rest[: len(opener := self._codec.markup(branch.opener))] == opener:
                return branch
        raise RefusalError(_LEFT_SCHEMA)

    async def _choose(self) -> JsonBranch:
        form = self._form
        calls = {branch.name: branch for branch in form.branches}
        answer = calls.pop(None, None)
        if answer and not (calls and await self._would_say(form.call_starts)):
            return answer
        if len(calls) == 1:
            return next(iter(calls.values()))
        lead = self._codec.markup(form.call_starts[0].removesuffix('"').rstrip(" "))
        quoted = {json.dumps(name): branch for name, branch in calls.items()}
        schema = {"type": "string", "enum": list(calls)}
        fitting = list(quoted)
        async with aclosing(self._look_ahead(max(map(len, quoted)), lead, schema)) as texts:
            async for text in texts:
                fitting = [name for name in quoted if name[: len(text)] == text[: len(name)]]
                if len(fitting) <= 1:
                    break
        if not fitting:
            raise RefusalError("The upstream didn't hold the model to the names of the tools.")
        return quoted[fitting[0]]  # Several are left only if the answer has run out of tokens.

    async def _would_say(self, starts: tuple[str, ...]) -> bool:
        starts = tuple("".join(start.split()) for start in starts)
        async with aclosing(self._look_ahead(max(map(len, starts)), [])) as texts:
            async for text in texts:
                if text.startswith(starts):
                    return True
                if not any(start.startswith(text) for start in starts):
                    break
        return False

    async def _look_ahead(
        self, characters: int, lead: list[int], schema: Json | None = None
    ) -> AsyncGenerator[str, None]:
        """Yields the model's next text as it grows, without spaces. It isn't in the answer."""
        generated: list[int] = []
        async with aclosing(self._request(schema, lead, characters + _SPARE_TOKENS)) as stream:
            async for produced in stream:
                generated += produced.tokens
                yield "".join(self._codec.text(generated).split())

    async def _start_json(self, branch: JsonBranch, start: int) -> None:
        end: list[int] = []
        async with aclosing(self._tokens(json.loads(branch.schema))) as tokens:
            async for token, logprobs in tokens:
                # llama.cpp also ends on special tokens that aren't among the model's stop tokens.
                if token in self._stops or token in self._codec.special:
                    end = [token] if token in self._stops else []
                    break
                self._emit([token], logprobs)
        try:
            json.loads(self._codec.text(self._output[start:]), strict=False)
        except (ValueError, RecursionError):
            raise RefusalError("The upstream's answer isn't the JSON that was asked for.") from None
        self._emit(self._codec.markup(branch.closer) + end, finish="stop")

    async def _continue_json(self, branch: JsonBranch, start: int) -> None:
        matcher = await asyncio.to_thread(self._replay, branch.schema, self._output[start:])
        if not matcher.is_stopped():
            async with aclosing(self._tokens()) as tokens:
                async for token, logprobs in tokens:
                    if token in self._stops:
                        break
                    if not matcher.try_consume_tokens([token]):
                        self._take_last_characters(matcher, token)
                        break
                    self._emit([token], logprobs)
        if not matcher.is_accepting():
            raise RefusalError(_LEFT_SCHEMA)
        self._emit(self._codec.markup(branch.closer), finish="stop")

    def _replay(self, schema: str, tokens: list[int]) -> "LLMatcher":
        from llguidance import LLMatcher  # Only an answer whose upstream was lost needs it.

        grammar = LLMatcher.grammar_from_json_schema(
            schema, overrides={"json_allow_general_unicode_escapes": True}
        )
        matcher = LLMatcher(self._tokenizer(), grammar, log_level=0)
        # Upstreams allow space around the JSON, and llguidance only inside it.
        text = self._codec.text(tokens)
        if text != text.lstrip():
            tokens = self._codec.continuation(text.lstrip())
        for token in tokens:
            if not matcher.try_consume_tokens([token]):
                matcher.try_consume_tokens(
                    self._codec.continuation(self._codec.text_of(token).rstrip())
                )
                if not matcher.is_accepting():
                    raise RefusalError(_LEFT_SCHEMA)
        return matcher

    def _take_last_characters(self, matcher: "LLMatcher", token: int) -> None:
        """One token may end the JSON and go beyond it."""
        characters = [t for c in self._codec.text_of(token) for t in self._codec.continuation(c)]
        count = matcher.try_consume_tokens(characters)
        if matcher.is_accepting():
            self._emit(characters[:count])

    async def _tokens(
        self, schema: Json | None = None
    ) -> AsyncGenerator[tuple[int, list[Logprobs] | None], None]:
        async with aclosing(self._request(schema, [])) as stream:
            async for produced in stream:
                for index, token in enumerate(produced.tokens):
                    yield token, produced.logprobs and produced.logprobs[index : index + 1]
                if produced.finish == "length":
                    self._emit([], finish="length")

    async def _request(
        self, schema: Json | None, lead: list[int], most_tokens: int | None = None
    ) -> AsyncGenerator[Produced, None]:
        job, is_first = self._job, not self._requests
        self._requests += 1
        output, limit = self._output + lead, job.sampling.max_tokens
        if len(output) >= limit:
            self._emit(lead, finish="length")
        sampling = replace(
            job.sampling, max_tokens=min(limit, len(output) + (most_tokens or limit))
        )
        tokens = job.tokens[: job.prompt_tokens] + output
        part = replace(job, tokens=tokens, sampling=sampling, known_tokens=self._known_tokens)
        self._known_tokens = len(tokens)

        def on_event(event: JobEvent) -> None:
            if is_first or not isinstance(event, Reused):  # The others reuse the job's own work.
                self._on_event(event)

        async with aclosing(self._upstream.stream(part, on_event, schema)) as stream:
            async for produced in stream:
                yield produced

    def _write(self, markup: str) -> None:
        self._emit(self._codec.markup(markup))

    def _emit(
        self,
        tokens: list[int],
        logprobs: list[Logprobs] | None = None,
        finish: FinishReason | None = None,
    ) -> None:
        if (count := self._job.sampling.logprobs) is not None and not logprobs:
            # Our own markup was certain.
            logprobs = [Logprobs(0.0, [(token, 0.0)][:count]) for token in tokens]
        self._output += tokens
        self._on_event(Produced(tokens, finish, logprobs))
        if finish or len(self._output) >= self._job.sampling.max_tokens:
            raise _FinishedError
