"""The model's tokenizer and chat template, as transformers reads them."""

import copy
import inspect
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import xxhash

from baton.core.errors import InvalidRequestError, StartupError
from baton.core.params import check_nesting
from baton.text.files import load_pretrained_tokenizer, make_tokenizer, read_chat_template
from baton.text.history import History, rewritings, spellings

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write printable bytes as themselves, and the rest, in order, as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, source: Path | Mapping[str, Any], chat_template: str | None = None) -> None:
        """`source` is a folder, or the arguments of transformers' PreTrainedTokenizerFast."""
        self._pretrained = load_pretrained_tokenizer(source) if isinstance(source, Path) else make_tokenizer(source)
        self._backend = self._pretrained.backend_tokenizer
        # Some files carry the settings of their training run.
        self._backend.no_truncation()
        self._backend.no_padding()
        vocabulary = self._backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.digest = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(sorted(vocabulary, key=vocabulary.get)))
        self.longest_token_characters: int = max(map(len, vocabulary))
        self.eos_token_id: int | None = self._pretrained.eos_token_id
        self._added = self._backend.get_added_tokens_decoder()
        self._added_ids = {added.content: token for token, added in self._added.items()}
        # These steer the renderer. As variables, they would let a client bring its own template.
        parameters = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved_variables = {*parameters, "messages", "conversations", "self"}
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)
        self._bytes: dict[int, bytes] = {}
        if chat_template is not None:
            self._pretrained.chat_template = read_chat_template(chat_template)
            self._check_template_syntax()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The library leaves this out of a pickle.
        self._backend.encode_special_tokens = self._pretrained.split_special_tokens

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            # The batch call is the one that lets go of the GIL.
            return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        except (TypeError, UnicodeError) as error:
            raise InvalidRequestError("the prompt is not valid Unicode", "prompt") from error

    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` puts before a text, and after it."""
        encoding = self._backend.encode("a")
        own = [place for place, source in enumerate(encoding.sequence_ids) if source is not None] or [0]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode_batch([tokens], skip_special_tokens=False)[0])

    def copy_of_pretrained(self) -> Any:
        return copy.deepcopy(self._pretrained)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def template(self, with_tools: bool) -> str:
        """A model may have one for chats with tools and another for the rest."""
        try:
            return str(self._pretrained.get_chat_template(tools=[] if with_tools else None))
        except ValueError as error:
            problem = "this model has no chat template: start Baton with --chat-template FILE, or send a completion"
            raise InvalidRequestError(problem, "messages") from error

    def render(self, template: str, messages: History, variables: Mapping[str, Any], **settings: Any) -> str:
        """In Jinja's sandbox."""
        check_nesting("chat_template_kwargs", variables)
        if reserved := self._reserved_variables & variables.keys():
            raise InvalidRequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        if "developer" not in template:
            messages = [{**one, "role": "system"} if one["role"] == "developer" else one for one in messages]
        render, errors = self._pretrained.apply_chat_template, []
        for history in itertools.chain.from_iterable(map(spellings, itertools.chain([messages], rewritings(messages)))):
            try:
                return str(render(history, chat_template=template, tokenize=False, **settings, **variables))
            # A template is a program, and may fail in any way.
            except Exception as error:
                errors.append(error)
        problem = f"the chat template cannot render these messages: {str(errors[0])[:1000]}"
        raise InvalidRequestError(problem, "messages") from errors[0]

    def added_token(self, text: str) -> int | None:
        return self._added_ids.get(text)

    def piece(self, token: int) -> str:
        """As the vocabulary writes it."""
        return str(self._backend.id_to_token(token) or "")

    def is_special(self, token: int) -> bool:
        return token in self._added and bool(self._added[token].special)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text. It may be only a part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _check_template_syntax(self) -> None:
        try:
            self.render(self.template(False), [{"role": "user", "content": "Hi"}], {}, add_generation_prompt=True)
        except InvalidRequestError as error:
            if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
                raise StartupError(f"--chat-template, line {cause.lineno}: {cause.message}") from error

    def _spell(self, token: int) -> bytes:
        piece = self.piece(token)
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else piece.encode()
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes([int(match[1], 16)])
        if self._backend.decoder is None:
            return f" {piece}".encode()
        # Decoded after another piece, because decoders strip the space from the start of a text.
        text: str = self._backend.decoder.decode(["a", piece])
        return text[1:].encode()
