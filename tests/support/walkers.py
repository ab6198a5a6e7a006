"""Follows a grammar at random, or recites a reply, in place of a model."""

import random

import numpy as np

from baton import SamplingParams
from baton.api.writer import Blocks
from baton.core.errors import GenerationError
from baton.core.request import Token
from baton.text.conversation import Conversation, Message
from baton.text.tokenizer import Tokenizer
from support.chats import prompter_for, write_chat_tokenizer


class Walker:
    def __init__(self, folder, style, markers_are_tokens):
        write_chat_tokenizer(folder, style, markers_are_tokens)
        self.tokenizer = Tokenizer(folder)
        self.prompter = prompter_for(self.tokenizer)

    def prompt(self, **chat):
        return self.prompter.chat_prompt(Conversation(**{"messages": [Message("user", "Hi")], **chat}))

    def prompt_text(self, messages, **chat):
        return self.tokenizer.decode(self.prompt(messages=messages, **chat).tokens)

    def start(self, params, chat):
        (reply,) = self.prompter.replies([self.prompt(**chat)], SamplingParams(max_tokens=None, **params))
        return reply, self.prompter.compiler.start(reply.request.sampling.shaping.grammar, 0, []).result()

    def allows(self, text, params=None, **chat):
        """As a whole reply."""
        _, matcher = self.start(params or {}, chat)
        try:
            (mask,) = matcher.masks(self.tokenizer.encode(text), [])
        except GenerationError:
            return False
        return bool(mask[0] & 1)

    def walk(self, seed, opening="", params=None, hints=(), **chat):
        """After `opening`, any token that the grammar allows. Now and then it writes as much of a hint as it may."""
        (reply, matcher), chance = self.start(params or {}, chat), random.Random(seed)
        tokens, hinted = self.tokenizer.encode(opening), []
        hints = [self.tokenizer.encode(hint) for hint in hints]
        while tokens[-1:] != [0]:
            assert len(tokens) < 3000, self.tokenizer.decode(tokens)
            (mask,) = matcher.masks(tokens, [])
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()
            if not (hinted and hinted[0] in allowed):
                fitting = [hint for hint in hints if hint[0] in allowed]
                hinted = list(chance.choice(fitting)) if fitting and chance.random() < 0.8 else []
            ends = 0 in allowed and chance.random() < 0.6
            tokens.append(0 if ends else hinted.pop(0) if hinted else chance.choice(allowed))
        return Blocks.of(reply.take([Token(token) for token in tokens], ended=True).parts)
