"""A tool loop of the OpenAI Agents SDK over each API, whole and streamed, against the server at the given URL."""

import asyncio
import sys
from pathlib import Path

import agents
import openai


@agents.function_tool
def read(name: str) -> str:
    """Reads a file."""
    return Path(name).read_text()


async def main():
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused")
    for api in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        agent = agents.Agent(name="Reader", instructions="Be of use.", model=api("m", client), tools=[read])
        assert (await agents.Runner.run(agent, "Read the note.")).final_output == "Done."
        streamed = agents.Runner.run_streamed(agent, "Read the note.")
        assert [event async for event in streamed.stream_events()]
        assert streamed.final_output == "Done."


asyncio.run(main())
