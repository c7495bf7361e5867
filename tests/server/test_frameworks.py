"""Agent frameworks, given only an address, a key and a name. They need the `frameworks` extra."""

import asyncio
import datetime
import importlib
import os

import pydantic
import pytest
from support.serving import KEY

pytest_plugins = ["support.says"]
pytestmark = pytest.mark.slow
CALL = '<think>Hm.</think><tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
TRIP = '{"day": "2027-03-01"}'


class Trip(pydantic.BaseModel):
    day: datetime.date


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Wet in {city}"


def framework(name):
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


@pytest.fixture(autouse=True)
def environment(shared, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{shared.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def test_pydantic_ai(says):
    agent = framework("pydantic_ai").Agent("openai:scripted", tools=[weather], instructions="Be brief.")

    async def run():
        served = says(
            '{"name": "weather", "arguments": {"city": "Oslo"}}', f'{{"name": "final_result", "arguments": {TRIP}}}'
        )
        assert (await agent.run("Hi", output_type=Trip)).output == Trip(day="2027-03-01")
        assert "Wet in Oslo" in served.llm.prompts[1]
        says("<think>Hm.</think>Rain.")
        async with agent.run_stream("Hi") as result:
            assert await result.get_output() == "Rain."

    asyncio.run(run())


def test_the_agents_sdk(says):
    agents = framework("agents")
    agents.set_tracing_disabled(True)  # it would send the run to OpenAI
    agent = agents.Agent("A", instructions="Be brief.", model="scripted", tools=[agents.function_tool(weather)])

    async def run():
        served = says(CALL, "Rain.")
        result = agents.Runner.run_streamed(agent, "Hi")
        assert [each async for each in result.stream_events()] and result.final_output == "Rain."
        assert "Wet in Oslo" in served.llm.prompts[1]
        says(TRIP)
        assert (await agents.Runner.run(agent.clone(output_type=Trip), "Hi")).final_output == Trip(day="2027-03-01")

    asyncio.run(run())


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "ollama"])
def test_langchain(says, protocol):
    served = says(CALL, "Rain.")
    if protocol == "anthropic":
        model = framework("langchain_anthropic").ChatAnthropic(model="scripted", base_url=served.url, api_key=KEY)
    elif protocol == "ollama":
        client = {"headers": {"Authorization": f"Bearer {KEY}"}}
        model = framework("langchain_ollama").ChatOllama(model="scripted", base_url=served.url, client_kwargs=client)
    else:
        model = framework("langchain_openai").ChatOpenAI(model="scripted", use_responses_api=protocol == "responses")
    tool = framework("langchain_core.tools").tool(weather)
    turn = model.bind_tools([tool]).invoke("Hi")
    chunks = model.bind_tools([tool]).stream([("user", "Hi"), turn, tool.invoke(turn.tool_calls[0])])
    assert "".join(chunk.text for chunk in chunks) == "Rain." and "Wet in Oslo" in served.llm.prompts[1]
    says(lambda prompt: f'{{"name": "Trip", "arguments": {TRIP}}}' if "Trip" in prompt else TRIP)
    assert model.with_structured_output(Trip).invoke("Hi") == Trip(day="2027-03-01")
