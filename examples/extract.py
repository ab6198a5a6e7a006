"""Gets a reply that is valid under a schema, as a Pydantic object. usage: extract.py [URL]"""

import sys
from typing import Literal

import openai
import pydantic


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


client = openai.OpenAI(base_url=f"{(sys.argv[1:] or ['http://127.0.0.1:8000'])[0]}/v1", api_key="unused")
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "Name the capital of France and its continent, as JSON."}]
reply = client.chat.completions.parse(model=model, messages=messages, temperature=0, response_format=Capital)
print(repr(reply.choices[0].message.parsed))
