"""Chat templates in each style of tool call, and a model that recites a given reply."""

import json

import tokenizers
import torch

from baton.text.constraints import Compiler, Vocabulary
from baton.text.conversation import Conversation, Message
from baton.text.prompts import Prompter
from support.checkpoints import build_model, edit_json, write_tokenizer
from support.formats import FAMILIES

HI = [{"role": "user", "content": "Hi"}]
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Łódź"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "<b>é</b>", "parameters": WEATHER_SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
SPECIAL_MARKERS = ["[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<|python_tag|>"]
ADDED_MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]

_FRAME = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|{{ m.role }}|>"
    "THOUGHT{{ m.tool_call_id }}{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>OPENING{% endif %}"
)
_OBJECT = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }} }'


def _template(call, thought="", opening=""):
    return _FRAME.replace("CALL", call).replace("THOUGHT", thought).replace("OPENING", opening)


_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
TEMPLATES = {
    "hermes": _template(
        f"<tool_call>{_OBJECT}</tool_call>", _THOUGHT, "{% if enable_thinking is false %}<think></think>\n{% endif %}"
    ),
    "always thinking": _template(f"<tool_call>{_OBJECT}</tool_call>", _THOUGHT, "<think>\n"),
    "granite 3": _template(f"<|tool_call|>[{_OBJECT}]"),
    "llama 3": _template(_OBJECT.replace('"arguments"', '"parameters"')),
    "mistral": _template(f"[TOOL_CALLS][{_OBJECT}]{{{{ c.id }}}}"),
    "mistral 3": _template("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"),
    "none": _template(""),
}


def write_chat_tokenizer(folder, style, markers_are_tokens=True, pieces=()):
    write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if style in FAMILIES:
        # The usual EOS is one of these formats' markers.
        tokenizer = tokenizers.Tokenizer.from_str(tokenizer.to_str().replace("<|end|>", "<|stop|>"))
        tokenizer.add_special_tokens(FAMILIES[style].markers if markers_are_tokens else [])
        edit_json(folder / "tokenizer_config.json", eos_token="<|stop|>")
    elif markers_are_tokens:
        tokenizer.add_special_tokens(SPECIAL_MARKERS)
        tokenizer.add_tokens(ADDED_MARKERS)
    tokenizer.add_tokens([piece for piece in pieces if tokenizer.token_to_id(piece) is None])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = FAMILIES[style].template if style in FAMILIES else TEMPLATES[style]
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return tokenizer


def write_reciter(folder, style, pieces):
    """A model whose every reply is `pieces`, a token each. They must differ, as each token decides the next."""
    tokenizer = write_chat_tokenizer(folder, style, pieces=pieces)
    size, script = tokenizer.get_vocab_size(), [tokenizer.token_to_id(piece) for piece in pieces]
    assert len(set(script)) == len(script)
    model = build_model("llama", vocab_size=size, num_hidden_layers=1, max_position_embeddings=1024)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        model.model.embed_tokens.weight[:, 0] = 1
        for place, token in enumerate(script, 1):
            model.model.embed_tokens.weight[token] = torch.eye(96)[place]
        for place, token in enumerate([*script, 0]):
            model.lm_head.weight[token, place] = 4
    model.save_pretrained(folder)
    return folder


def prompter_for(tokenizer):
    compiler = Compiler(Vocabulary(tokenizer.to_json(), tokenizer.vocab_size, [0]))
    return Prompter(tokenizer, compiler, tokenizer.vocab_size, frozenset([0]), {}, 4096, 4096)


def chat_tokens(tokenizer, text="Hi"):
    return prompter_for(tokenizer).chat_prompt(Conversation(messages=[Message("user", text)])).tokens


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
