import base64
import dataclasses
import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from baton import InvalidRequestError, SamplingParams
from baton.core.request import Request, Token
from baton.text.reply import Reply
from baton.text.stops import StopFilter
from baton.text.tokenizer import Tokenizer
from support.chats import chat_tokens, prompter_for
from support.checkpoints import VOCAB_SIZE

WORDS = st.text("ab", min_size=1, max_size=4)


@given(pieces=st.lists(WORDS, max_size=8), stops=st.lists(WORDS, max_size=3))
def test_stop_strings_match_a_search_of_the_whole_text(pieces, stops):
    stop_filter, sent, text = StopFilter(stops), "", ""
    for piece in pieces:
        sent, text = sent + stop_filter.feed(piece), text + piece
        if found := [text.index(stop) for stop in stops if stop in text]:
            assert (stop_filter.met in stops, sent) == (True, text[: min(found)])
            return
        # Text is held back only while it could still become a stop string.
        assert sent == text or any(stop.startswith(text[len(sent) :]) for stop in stops)
    assert (stop_filter.met, sent + stop_filter.flush()) == (None, text)


@pytest.fixture(scope="module")
def byte_level(tiny):
    return Tokenizer(tiny("llama")), tokenizers.Tokenizer.from_file(str(tiny("llama") / "tokenizer.json"))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """In the manner of Llama 2, Mistral and Gemma: a BOS, spaces as ▁, and bytes for what the vocabulary lacks."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    model = tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder, "{{ bos_token }}{{ messages[0].content }}")


def streamed(tokenizer, prompt, output, prompt_text=None):
    request = Request(prompt, len(prompt), len(prompt) + len(output))
    reply = Reply(tokenizer, request, SamplingParams(echo=prompt_text is not None), prompt_text)
    return "".join(reply.take([Token(token)], ended=False).text for token in output) + reply.take([], ended=True).text


@given(output=st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=20))
def test_any_tokens_stream_as_the_library_decodes_them(byte_level, output):
    ours, library = byte_level
    assert streamed(ours, ours.encode("The"), output) == library.decode(output)


@given(text=st.text("ab é🦜\n", max_size=12))
def test_sentencepiece_keeps_spaces_and_joins_bytes(sentencepiece, text):
    tokens = sentencepiece.encode(f"a {text}")
    assert streamed(sentencepiece, tokens[:2], tokens[2:]) == f" {text}"
    assert streamed(sentencepiece, tokens[:2], tokens[2:], "a") == f"a {text}"


def test_a_character_may_begin_in_the_prompt(byte_level):
    tokens = byte_level[0].encode("a🦜b")
    assert streamed(byte_level[0], tokens[:3], tokens[3:]) == "🦜b"
    assert streamed(byte_level[0], tokens[:3], tokens[-1:]) == "b"


def test_a_chat_prompt_has_one_bos(sentencepiece):
    assert sentencepiece.encode("a").count(0) == chat_tokens(sentencepiece, "a").count(0) == 1


@pytest.mark.parametrize(
    ("stops", "text", "met"),
    [
        (["<s>"], "a", "<s>"),
        (["a<s> b"], "", "a<s> b"),
        (["<s>a"], "a b a", None),
        (["s", ">"], "a b a", None),
        (["a b"], "", "a b"),
    ],
)
def test_a_special_token_stops_a_reply_only_if_it_is_spelt_out(sentencepiece, stops, text, met):
    output = [Token(token) for token in (258, 0, 257, 259, 260)]
    reply = Reply(sentencepiece, Request([0], 1, 6), SamplingParams(stop=stops), None)
    pieces = [reply.take([token], ended=token is output[-1]).text for token in output]
    assert ("".join(pieces), reply.met_stop_string) == (text, met)


def test_the_work_on_a_text_that_is_too_long_goes_by_the_context(byte_level, monkeypatch):
    tokenizer, sizes = byte_level[0], []
    prompter = dataclasses.replace(prompter_for(tokenizer), context_tokens=50_000)
    longest = tokenizer.decode([max(range(1, VOCAB_SIZE), key=lambda token: len(tokenizer.piece(token)))])
    fitting = longest * (5 * 50_000 // len(longest))
    assert prompter.prompt(fitting).tokens == tokenizer.encode(fitting)
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, *rest: sizes.append(len(text)) or encode(text, *rest))
    with pytest.raises(InvalidRequestError, match=r"context length is 50000 .* tokens or more"):
        prompter.prompt("\1" * 50_000 * tokenizer.longest_token_characters)
    assert 0 < sum(sizes) < 3 * 50_000


def test_kimis_ranks_load_without_its_code(tmp_path):
    merged = [b"ab", b"abC", b"12", b"123", b"1234", "中".encode()[:2], "中".encode(), "中a".encode()]
    pieces = [bytes([byte]) for byte in range(256)] + merged
    ranks = [b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces)]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(ranks))
    added = {"265": {"content": "[EOS]", "special": True}, "270": {"content": "<|tool_call_end|>", "special": False}}
    code = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None], "AutoConfig": "kimi.Config"}}
    config = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]", "added_tokens_decoder": added, **code}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k2", **code}))
    tokenizer = Tokenizer(tmp_path)
    # Text is cut at a capital, after three digits, and around Han.
    assert tokenizer.encode("abC1234中a<|tool_call_end|>") == [256, ord("C"), 259, ord("4"), 262, ord("a"), 270]
    assert (tokenizer.eos_token_id, tokenizer.vocab_size) == (265, len(pieces) + 256)
