"""The libraries that can use the Responses API in the place of chat completions."""

import asyncio

import litellm
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.clients.prompts import KEY, plain_chat, user
from tests.families import FAMILIES
from tests.harness.scripted import prompts_of, recite, serving

CALL = ("The timetable knows.", "", [("next_ferry", {"port": "Dover"})])
ANSWER = ("That is all.", "It leaves at noon.", [])


def next_ferry(port: str) -> str:
    """When the next ferry leaves."""
    return f"At noon from {port}."


@pytest.fixture(scope="module")
def scripted():
    with serving(FAMILIES["qwen3.5"]) as server:
        yield server


def run_langchain(server, is_streamed):
    ferry = tool(next_ferry)
    address = {"base_url": f"{server.url}/v1", "api_key": KEY, "model": server.model}
    model = ChatOpenAI(**address, use_responses_api=True, streaming=is_streamed).bind_tools([ferry])
    called = model.invoke([asked := HumanMessage("When?")])
    return model.invoke([asked, called, *map(ferry.invoke, called.tool_calls)]).text


def run_pydantic_ai(server, is_streamed):
    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key=KEY)
    model = OpenAIResponsesModel(server.model, provider=provider)
    agent = pydantic_ai.Agent(model, tools=[next_ferry])

    async def run():
        if not is_streamed:
            return (await agent.run("When?")).output
        async with agent.run_stream("When?") as stream:
            return await stream.get_output()

    return asyncio.run(run())


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("run", [run_langchain, run_pydantic_ai])
def test_a_tool_loop_finishes(scripted, run, is_streamed):
    recite(scripted, CALL, ANSWER)
    assert run(scripted, is_streamed) == "It leaves at noon."
    first, second = prompts_of(scripted)
    assert second.startswith(first)
    assert "At noon from Dover." in second


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm_gets_the_answer_of_the_same_chat(sim, provider):
    address = {"model": f"{provider}/{sim.model}", "api_base": f"{sim.url}/v1", "api_key": KEY}
    response = litellm.responses(**address, input="Hello", temperature=0, max_output_tokens=16)
    assert response.output_text == plain_chat(sim, [user("Hello")], max_tokens=16)[0]
