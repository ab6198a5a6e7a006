"""Calls with awkward arguments, and what a template makes of them."""

from baton.text.conversation import FunctionCall, Message, PastCall
from support.chats import CLOCK
from support.formats import FAMILIES

USER = Message("user", "Hi")
# Those whose arguments are not JSON.
NOTATIONS = "qwen", "glm 4.5", "glm 4.7", "minimax", "gemma", "lfm"
SCHEMA = {
    "$defs": {"text": {"type": "string"}, "tree": {"properties": {"kids": {"items": {"$ref": "#/$defs/tree"}}}}},
    "properties": {
        "a": {"type": "string"},
        "b": {"$ref": "#/$defs/text"},
        "c": {"anyOf": [{"type": "integer", "maximum": 99}, {"type": "null"}]},
        "d": {"type": "number"},
        "e": {"type": ["boolean", "string"]},
        "f": {"enum": ["1", "null", 2]},
        "g": {"allOf": [{"$ref": "#/$defs/tree"}, {"type": "object"}]},
        "h": {"type": "array"},
    },
}
AWKWARD = [
    {},
    {"a": "007", "b": "true", "c": None, "d": -1.5e-07, "e": True, "f": "1"},
    {"a": "", "b": "\n two\n\n lines \n", "c": 7, "e": "None", "f": 2, "g": {"kids": [{"kids": []}, {}]}},
    {"a": '{"x": [1]}', "b": 'it\'s "é" \\n \\ 🦜, (a=b) <b>]}', "f": "null", "h": ["1", 1, None, {"k": [False]}]},
]


def tools_with(parameters, name="f", strict=True):
    return [{"function": {"name": name, "parameters": parameters, "strict": strict}}, CLOCK]


def turn(*calls, text="", thought=None):
    past = [PastCall(FunctionCall(*call), f"id{index}") for index, call in enumerate(calls)]
    results = [Message("tool", f"result {index}", tool_call_id=call.id) for index, call in enumerate(past)]
    return [Message("assistant", text, tool_calls=past, reasoning=thought), *results]


def written(walker, style, calls, tools):
    """A reply of reasoning and these calls, taken from what the template makes of them."""
    text = walker.prompt_text([USER, *turn(*calls)], tools=tools)
    if style == "harmony":
        return FAMILIES[style].thought + text.split("<|start|>assistant")[1].split("<|call|>")[0]
    return FAMILIES[style].thought + text.split("<|assistant|>")[1].split("<|stop|>")[0]
