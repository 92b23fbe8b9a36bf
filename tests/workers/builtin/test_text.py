import pytest
import transformers

from tests.workers.builtin.tiny import END, byte_tokenizer
from workers.builtin.text import TextStream, Vocabulary


def pieces(tokenizer, tokens, stops=(), continues_text=False):
    stream, sent = TextStream(Vocabulary(tokenizer, 300, [END]), stops, continues_text), []
    for position, token in enumerate(tokens, 1):
        if not stream.stopped:
            last = position == len(tokens)
            sent.append(stream.until_stop(stream.decode(token, last), last))
    return sent


def spelled(text, stops=()):
    tokenizer = byte_tokenizer()
    return pieces(tokenizer, tokenizer.encode(text), stops)


def test_half_a_character_is_never_sent():
    assert spelled("é😀!") == ["", "é", "", "", "", "😀", "!"]


def test_an_answer_cut_inside_a_character_ends_as_the_tokenizer_would():
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("a😀")[:-1]
    assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens) == "a\ufffd"


def test_special_and_padding_tokens_add_no_text_but_other_added_ones_do():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>"])
    assert "".join(pieces(tokenizer, [*tokenizer.encode("<think>a<|end|>"), 299])) == "<think>a"


@pytest.mark.parametrize(
    ("text", "stops", "sent"),
    [
        ("abENDc", ["END"], ["a", "b", "", "", ""]),
        ("aENxb", ["END"], ["a", "", "", "ENx", "b"]),
        ("aEN", ["END"], ["a", "", "EN"]),
        ("aaab", ["aab"], ["", "", "a", ""]),
        ("xabc", ["bc", "abc"], ["x", "", "", ""]),
    ],
)
def test_what_may_become_a_stop_string_is_held_back(text, stops, sent):
    assert spelled(text, stops) == sent


def test_sentencepiece_loses_its_first_space_only_at_the_start_of_a_text():
    names = ["</s>", "<s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁one", "▁two"]
    tokenizer = transformers.LlamaTokenizer(
        vocab={name: token for token, name in enumerate(names)}, merges=[]
    )
    tokens = [259, 260, *(3 + byte for byte in "é".encode())]
    assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens) == "one twoé"
    assert "".join(pieces(tokenizer, tokens, continues_text=True)) == " one twoé"


def test_every_byte_has_its_own_spelling():
    vocabulary = Vocabulary(byte_tokenizer(), 300, [END])
    assert sorted(vocabulary.spelling(token) for token in range(1, 257)) == [
        bytes([byte]) for byte in range(256)
    ]
