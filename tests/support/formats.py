"""A small chat template in each family's format of calls, with the habits that Baton has to allow for."""

import re
from typing import NamedTuple

_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_THINK = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_EACH = "{% for k, v in c.function.arguments | items %}"
_RAW = "{{ v if v is string else v | tojson }}"


class Family(NamedTuple):
    template: str
    # A reply's reasoning, from where the prompt ends. Its text is "Hm.".
    thought: str = ""
    # What stands before the content, and what ends a turn of calls.
    answer_opener: str = ""
    end: str = "<|stop|>"

    @property
    def markers(self):
        found = re.findall(r"""<[^<>\s{}'=]+>|\[/?[A-Z_]+\]""", self.template + self.thought + self.end)
        return sorted(set(found))


def _calls(call, opener="", closer="", between=""):
    more = f"{{% if not loop.first %}}{{{{ {between!r} }}}}{{% endif %}}"
    return (
        f"{{% if m.tool_calls %}}{opener}{{% for c in m.tool_calls %}}{more}{call}{{% endfor %}}{closer}{{% endif %}}"
    )


def _template(calls, head=_TOOLS, thought="", opening="", end="<|stop|>", body="{{ m.content }}"):
    turn = f"<|{{{{ m.role }}}}|>{thought}{{{{ m.tool_call_id }}}}{body}{calls}{end}"
    prompt = f"{{% if add_generation_prompt %}}<|assistant|>{opening}{{% endif %}}"
    # Jinja would drop a newline that follows a tag.
    return f"{head}{{% for m in messages %}}{turn}{{% endfor %}}{prompt}".replace("\n", "{{ '\\n' }}")


def _deepseek(call, between):
    def marker(found):
        return "<\uff5c" + found[1].replace(" ", "▁") + "\uff5c>"

    calls = _calls(f"(tool call begin){call}(tool call end)", "(tool calls begin)", "(tool calls end)", between)
    template = _template(calls, "", opening="{% if thinking %}<think>{% else %}{# </think> #}{% endif %}")
    return re.sub(r"\((tool [a-z ]+)\)", marker, template)


def _glm(newline):
    argument = f"<arg_key>{{{{ k }}}}</arg_key>{newline}<arg_value>{_RAW}</arg_value>{newline}"
    call = f"{newline}<tool_call>{_NAME}{newline}{_EACH}{argument}{{% endfor %}}</tool_call>"
    return Family(_template(_calls(call), thought=_THINK), f"{newline}<think>Hm.</think>", end="<|observation|>")


_QWEN_VALUE = "{{ v | tojson if v is iterable and v is not string else v }}"
_QWEN = f"<function={_NAME}>\n{_EACH}<parameter={{{{ k }}}}>\n{_QWEN_VALUE}\n</parameter>\n{{% endfor %}}</function>"
_MINIMAX = (
    f'<invoke name="{_NAME}">\n{_EACH}<parameter name="{{{{ k }}}}">{_RAW}</parameter>\n{{% endfor %}}</invoke>\n'
)
_GEMMA_VALUE = (
    '{% macro spelt(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, one in v | dictsort %}{{ k }}:{{ spelt(one) }}{{ "," if not loop.last }}{% endfor %}{{ "}" }}'
    '{% elif v is iterable %}[{% for one in v %}{{ spelt(one) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_HARMONY = (
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}{{ reasoning_effort }}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
    "{{ raise_exception('both') if m.content and m.thinking }}{% if m.content or m.thinking %}"
    "<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|><|start|>assistant{% endif %}"
    f" to=functions.{_NAME}<|channel|>commentary json<|message|>{_JSON}<|call|>"
    "{% else %}{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|constrain|> <|return|> #}"
)
_OBJECT = f'{{{{ "{{" }}}}"name": "{_NAME}", "arguments": {_JSON}}}'

FAMILIES = {
    "qwen": Family(
        _template(_calls(f"<tool_call>\n{_QWEN}\n</tool_call>", between="\n"), thought=_THINK, opening="<think>\n"),
        "Hm.\n</think>\n\n",
    ),
    "glm 4.5": _glm("\n"),
    "glm 4.7": _glm(""),
    "minimax": Family(
        _template(_calls(_MINIMAX, "<minimax:tool_call>\n", "</minimax:tool_call>"), thought=_THINK, opening="<think>"),
        "Hm.</think>\n\n",
    ),
    "gemma": Family(
        _template(
            _calls(f"<|tool_call>call:{_NAME}{{{{ spelt(c.function.arguments) }}}}<tool_call|>"),
            _GEMMA_VALUE + _TOOLS,
            "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}",
        ),
        "<|channel>thought\nHm.\n<channel|>",
        end="<|tool_response>",
    ),
    "harmony": Family(
        _HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        "<|call|>",
    ),
    "deepseek v3": Family(_deepseek(f"function(tool sep){_NAME}\n```json\n{_JSON}\n```", "\n")),
    "deepseek v3.1": Family(_deepseek(f"{_NAME}(tool sep){{{{ '' + c.function.arguments }}}}", "")),
    "kimi": Family(
        _template(
            _calls(
                f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
                "<|tool_calls_section_begin|>",
                "<|tool_calls_section_end|>",
            ),
            thought=_THINK,
        ),
        "<think>Hm.</think>",
    ),
    "lfm": Family(_template("", "List of tools: [{{ tools | tojson }}]{# <|tool_call_start|> <|tool_call_end|> #}")),
    "nemotron": Family(_template(_calls(_OBJECT, "<TOOLCALL>[", "]</TOOLCALL>", ", "), _TOOLS + "{# /no_think #}")),
    "phi": Family(
        _template(
            "{# <|tool_call|> <|/tool_call|> #}",
            "",
            body="{{ m.content }}{% if m['tools'] %}<|tool|>{{ '' + m['tools'] }}<|/tool|>{% endif %}",
        ),
        end="<|end|>",
    ),
    "granite": Family(_template("", _TOOLS + "{# <|start_of_role|> <|tool_call|> #}")),
    "smollm": Family(_template("", "{{ xml_tools | default('') | tojson }}{# <tool_call> </tool_call> #}")),
    "mistral 4": Family(
        _template(
            _calls(f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}"),
            _TOOLS + "[MODEL_SETTINGS]{{ reasoning_effort }}{# [/THINK] [THINK] #}",
        ),
        "[THINK]Hm.[/THINK]",
    ),
}
