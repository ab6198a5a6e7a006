"""Lets a model call Python functions until it can answer. usage: tool_loop.py [URL]

Any chat model will do that is clever enough, such as: baton serve HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import json
import sys

import openai


def get_weather(city):
    """Get the current weather in a city."""
    return {"city": city, "temperature_c": 17, "sky": "rain"}


def get_population(city):
    """Get the number of people who live in a city."""
    return {"city": city, "people": 2_100_000}


FUNCTIONS = {function.__name__: function for function in (get_weather, get_population)}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": function.__doc__, "parameters": CITY}}
    for name, function in FUNCTIONS.items()
]

client = openai.OpenAI(base_url=f"{(sys.argv[1:] or ['http://127.0.0.1:8000'])[0]}/v1", api_key="unused")
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is the weather in Paris?"}]
for _ in range(5):
    reply = client.chat.completions.create(model=model, messages=messages, tools=TOOLS, temperature=0, max_tokens=60)
    messages.append(message := reply.choices[0].message)
    if not message.tool_calls:
        print("answer:", message.content)
        break
    for call in message.tool_calls:
        result = json.dumps(FUNCTIONS[call.function.name](**json.loads(call.function.arguments)))
        print(f"{call.function.name}({call.function.arguments}) -> {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
