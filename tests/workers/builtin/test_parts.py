import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.workers.builtin.reciter import TAGS, tagged_tokenizer
from tests.workers.builtin.tiny import END
from workers.builtin.parts import AnswerParser, Layout, Parts
from workers.builtin.text import TextStream, Vocabulary

TOKENIZER = tagged_tokenizer()
VOCABULARY = Vocabulary(TOKENIZER, 300, [END])
CALL = '<tool_call>\n{"name": "f", "arguments": {"é": 1.50}}\n</tool_call>'
CALLED = ("f", '{"é": 1.50}')


def parsed(text, stops=(), first="start", vocabulary=VOCABULARY, **layout):
    layout = Layout(vocabulary.tags(*TAGS), first, functions=frozenset("f"), **layout)
    parser = AnswerParser(TextStream(vocabulary, stops, False), layout)
    tokens = [*(TOKENIZER.encode(text) if isinstance(text, str) else text), None]
    return Parts.of([parser.add(token, token is None) for token in tokens if not parser.stopped])


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("\n<think>\na\n\nb\n</think>\n\n  c\n", Parts("  c\n", "a\n\nb")),
        ("<think>\n\n</think>\nc", Parts("c")),
        ("<think>a", Parts("", "a")),
        ("a <think>b</think></tool_call>", Parts("a <think>b</think></tool_call>")),
        (f"<think>{CALL}</think>", Parts("", CALL)),
        (f"{CALL}\n{CALL}\n", Parts("", "", (CALLED, CALLED))),
        (f"a{CALL}\nb", Parts("a\nb", "", (CALLED,))),
        (CALL.removesuffix("</tool_call>") * 2, Parts("", "", (CALLED, CALLED))),
        ('<tool_call>{"name": "f"}</tool_call>', Parts("", "", (("f", "{}"),))),
    ],
)
def test_an_answer_is_sorted_into_its_parts(text, parts):
    assert parsed(text) == parts


@pytest.mark.parametrize(
    "written",
    [
        "",
        "f(1)",
        "[]",
        '{"name": "f", "arguments": {"a": ',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "parameters": {"a": 1}}',
        '{"name": "not offered", "arguments": {}}',
        '{"name": "f", "arguments": {"a": ' + "[" * 5000,
    ],
    ids=lambda written: written[:40],
)
@pytest.mark.parametrize("end", ["</tool_call>b", ""])
def test_what_is_no_call_is_content_with_its_tags(written, end):
    text = f"a<tool_call>{written}{end}"
    assert parsed(text) == Parts(text)
    assert parsed(text + CALL) == Parts(text, "", (CALLED,))


@given(st.lists(st.sampled_from([*TAGS, "a", "é", " ", "\n", "{", '"'])))
def test_content_without_a_call_is_never_changed(pieces):
    text = "a" + "".join(pieces)
    assert parsed(text) == Parts(text)


def test_a_tag_that_is_spelled_out_is_text():
    spelled = [token for character in "</think>" for token in TOKENIZER.encode(character)]
    assert parsed(spelled, first="reasoning") == Parts("", "</think>")


def test_a_tag_may_be_a_special_token():
    tokenizer = tagged_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": TAGS})
    vocabulary = Vocabulary(tokenizer, 300, [END])
    assert parsed("<think>a</think>b<tool_call>c", vocabulary=vocabulary) == Parts("b<tool_call>c", "a")


def test_half_a_character_stays_in_its_part():
    tokens = [TOKENIZER.encode("é")[0], *TOKENIZER.encode("</think>b")]
    assert parsed(tokens, first="reasoning") == Parts("b", "\ufffd")


def test_stop_strings_end_only_the_content():
    assert parsed(f"<think>a\nb</think>\n\n{CALL}c\nd", stops=["\n"]) == Parts("c", "a\nb", (CALLED,))


def test_the_only_call_ends_the_answer_and_frees_the_text_that_was_held():
    assert parsed(f"aEN{CALL}b{CALL}", stops=["END"], one_call=True) == Parts("aEN", "", (CALLED,))
