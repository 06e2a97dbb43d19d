"""Tool loops of the OpenAI Agents SDK and of pydantic-ai, on chat completions and on Responses."""

import asyncio
from typing import Annotated, Literal

import agents
import pydantic_ai
import pytest
from openai import AsyncOpenAI
from pydantic import BaseModel, Field
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.clients.prompts import KEY
from tests.families import CODE, FAMILIES, REASONING, TEXT
from tests.harness.scripted import prompts_of, recite, serving

QUESTION, ANSWER = "Book a ferry to Dover.", "It leaves at noon."


def chat_model(name, client):
    return agents.OpenAIChatCompletionsModel(
        name, client, should_replay_reasoning_content=lambda _: True
    )


async def run_agents_sdk(
    server, tool, is_streamed, is_forced=False, max_tokens=1000, model=chat_model, **options
):
    async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        forcing = {"tool_choice": "required", "parallel_tool_calls": False} if is_forced else {}
        agent = agents.Agent(
            name="Clerk",
            instructions="Be brief.",
            model=model(server.model, client),
            model_settings=agents.ModelSettings(temperature=0, max_tokens=max_tokens, **forcing),
            tools=[agents.function_tool(tool)],
        )
        if not is_streamed:
            return (await agents.Runner.run(agent, QUESTION, **options)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION, **options)
        assert [event async for event in result.stream_events()]
        return result.final_output


async def run_pydantic_ai(server, tool, is_streamed, is_forced=False, max_tokens=1000):
    def settings(context):
        forcing = {"tool_choice": "required", "parallel_tool_calls": False}
        first = forcing if is_forced and context.run_step == 1 else {}
        return {"temperature": 0, "max_tokens": max_tokens} | first

    async def read(_context, events):
        seen.extend([event async for event in events])

    seen, provider = [], OpenAIProvider(base_url=f"{server.url}/v1", api_key=KEY)
    agent = pydantic_ai.Agent(
        OpenAIChatModel(server.model, provider=provider),
        instructions="Be brief.",
        model_settings=settings,
        tools=[tool],
        retries=0,
    )
    async with agent:
        result = await agent.run(QUESTION, event_stream_handler=read if is_streamed else None)
    assert bool(seen) == is_streamed
    return result.output


async def run_on_responses(*args, **options):
    return await run_agents_sdk(*args, model=agents.OpenAIResponsesModel, **options)


@pytest.fixture(params=[run_agents_sdk, run_on_responses, run_pydantic_ai])
def run_agent(request, is_streamed):
    return lambda *args, **options: asyncio.run(request.param(*args, is_streamed, **options))


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def is_streamed(request):
    return request.param


@pytest.fixture(scope="module", params=["qwen3.5", "gpt-oss", "gemma4"])
def scripted(request):
    with serving(FAMILIES[request.param]) as server:
        yield server


def test_a_loop_with_a_forced_call_finishes_on_the_real_model(real, run_agent):
    def loop(result):
        """Gives the tokens of all its prompts."""
        booked = []

        def book(port: Literal["Dover", "Calais"], seats: Annotated[int, Field(ge=1, le=9)]) -> str:
            """Book a trip."""
            booked.append((port, seats))
            return result

        before = real.metrics()["prompt_tokens_total"]
        assert run_agent(real, book, is_forced=True, max_tokens=40)
        ((port, seats),) = booked
        assert port in ("Dover", "Calais")
        assert type(seats) is int
        return real.metrics()["prompt_tokens_total"] - before

    # Each word is one token.
    assert loop("Booked for noon on Monday") - loop("Booked for noon") == 2


class Car(BaseModel):
    metres: float
    electric: bool
    drivers: list[str]


def test_a_loop_finishes_in_a_familys_own_format(scripted, run_agent):
    booked = []

    def book(zip: str, seats: int, note: str, car: Car, cabin: int | None) -> str:
        """Book a trip."""
        booked.append((zip, seats, note, car, cabin))
        return "TICKET_4711"

    car = Car(metres=4.5, electric=True, drivers=["Åsa", "7"])
    arguments = {"zip": "10115", "seats": 2, "note": CODE, "car": car.model_dump(), "cabin": None}
    # Gemma 4 reasons only when it is asked to, but its output is read all the same.
    calling = (REASONING, TEXT * scripted.family.has_text, [("book", arguments)])
    recite(scripted, calling, (REASONING, ANSWER, []))

    assert run_agent(scripted, book) == ANSWER
    assert booked == [("10115", 2, CODE, car, None)]
    first, second = prompts_of(scripted)
    assert "Book a trip." in first
    before, call, after = second.partition("10115")
    assert call
    assert REASONING in before
    assert "TICKET_4711" in after


@pytest.mark.parametrize("is_stored", [False, True], ids=["resent", "stored"])
def test_a_loop_of_several_turns_keeps_its_history_on_responses(scripted, is_streamed, is_stored):
    ports, asked = ["Dover", "Calais", "Ostend"], []

    def tide(port: str) -> str:
        """Look up the tide."""
        asked.append(port)
        return f"TIDE_{len(asked)}"

    calls = [(f"Next is {port}.", "", [("tide", {"port": port})]) for port in ports]
    recite(scripted, *calls, (REASONING, ANSWER, []))

    loop = run_on_responses(scripted, tide, is_streamed, auto_previous_response_id=is_stored)
    assert asyncio.run(loop) == ANSWER
    assert asked == ports
    prompts = prompts_of(scripted)
    assert [prompt.count("TIDE_") for prompt in prompts] == [0, 1, 2, 3]
    assert [prompt.count("Next is") for prompt in prompts] == [0, 1, 2, 3]
    assert all(prompt.count(QUESTION) == prompt.count("Be brief.") == 1 for prompt in prompts)
