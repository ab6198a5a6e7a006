"""A real server whose model says what a test tells it to, and a bare home for a client program to run in."""

import json
import subprocess

import transformers

from support.chats import TEMPLATES
from support.checkpoints import REAL_MODEL, build_model
from support.engines import Server


def write_long_model(folder):
    """Tiny, but with a real tokenizer and room for an agent's prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    tokenizer.chat_template = TEMPLATES["hermes"].replace("<|end|>", tokenizer.eos_token)
    tokenizer.save_pretrained(folder)
    sizes = {
        "vocab_size": len(tokenizer),
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 1 << 17,
    }
    build_model("llama", eos_token_id=tokenizer.eos_token_id, **sizes).save_pretrained(folder)
    return folder


class ScriptedServer(Server):
    def __init__(self, model, plants, *flags):
        super().__init__(model, *flags, env=plants.env)
        self._plants, self._tokenizer = plants, transformers.AutoTokenizer.from_pretrained(model)

    def will_say(self, *replies):
        self._plants.clear()
        self._plants.turn_on("scripted")
        for number, reply in enumerate(replies):
            tokens = [*self._tokenizer.encode(reply), self._tokenizer.eos_token_id]
            (self._plants.folder / f"script-{number:03}").write_text(json.dumps(tokens))

    @property
    def prompts(self):
        """Those that got a scripted reply."""
        paths = sorted(self._plants.folder.glob("prompt-*"))
        return [self._tokenizer.decode(json.loads(path.read_text())) for path in paths]


class Home:
    def __init__(self, folder):
        self.folder, self.project = folder, folder / "project"
        self.project.mkdir()

    def run(self, *command, **variables):
        """With none of this process's variables, so that no key or setting of the user's is found."""
        env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": str(self.folder), **variables}
        return subprocess.run(
            list(map(str, command)), cwd=self.project, env=env, input="", capture_output=True, text=True, timeout=170
        )
