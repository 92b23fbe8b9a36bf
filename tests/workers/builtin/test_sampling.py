import json
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tasks.runtime.errors import Refusal
from tests.workers.builtin.tiny import END, prompt_of, reference
from workers.builtin.params import Completion
from workers.builtin.sampling import Sampler

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "strict": True, "schema": schema}}


def draws(logits, count, **params):
    sampler, drawn = Sampler(Completion(prompt="", **params), 1, [], None), Counter()
    for _ in range(count):
        token, _ = sampler.pick(logits)
        sampler.accept(token)
        drawn[token] += 1
    return drawn


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, []),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        ({"temperature": 2, "top_k": 5, "top_p": 0.8}, [TopKLogitsWarper(5), TopPLogitsWarper(0.8)]),
    ],
)
def test_samples_follow_transformers_distribution(params, warpers):
    logits = torch.tensor([1.0, 2.0, -0.5, 0.0, 1.5, 0.5])
    scores = logits[None] / params.get("temperature", 1)
    for warper in warpers:
        scores = warper(None, scores)
    drawn = draws(logits, 1500, **params)
    for token, chance in enumerate(scores[0].softmax(0).tolist()):
        assert drawn[token] / 1500 == pytest.approx(chance, abs=0.04 if chance else 0)


def test_a_nucleus_may_be_most_of_the_vocabulary():
    assert 900 < max(draws(torch.linspace(0, -0.01, 2000), 200, top_p=0.5)) <= 1000


def test_a_model_that_gives_nan_fails_instead_of_answering():
    with pytest.raises(Refusal, match="not a number"):
        draws(torch.tensor([0.0, torch.nan]), 1, temperature=0)


def test_a_seed_repeats_an_answer_and_choices_differ(local):
    def answers(**params):
        answer = local.whole(say="hi", temperature=1, max_tokens=12, ignore_eos=True, **params)
        assert answer["usage"]["completion_tokens"] == 12 * params.get("n", 1)
        assert answer["usage"]["prompt_tokens"] == len("<user>hi\n<assistant>")
        return [tuple(choice["token_ids"]) for choice in answer["choices"]]

    three = answers(seed=-7, n=3)
    assert three == answers(seed=-7, n=3)
    assert len({*three, *answers(seed=8), *answers(), *answers()}) == 6


def test_penalties_and_bias_follow_openais_formula(tiny_model, local):
    model, tokens, counts = reference(tiny_model), prompt_of(8), torch.zeros(264)
    for _ in range(40):
        logits = model(torch.tensor([tokens])).logits[0, -1] - 0.4 * counts + 1.5 * (counts > 0)
        logits[END] -= 100
        logits[9] += 3
        tokens.append(int(logits.argmax()))
        counts[tokens[-1]] += 1
    body = {"prompt": prompt_of(8), "max_tokens": 40, "logit_bias": {str(END): -100, "9": 3}}
    assert local.hear(**body, frequency_penalty=0.4, presence_penalty=-1.5).token_ids == tokens[8:]
    assert local.hear(**body).token_ids != tokens[8:]


def test_logprobs_are_the_models(tiny_model, local):
    choice = local.whole(prompt=prompt_of(8), max_tokens=5, logprobs=2, temperature=0.7, seed=1)["choices"][0]
    expected = (
        reference(tiny_model)(torch.tensor([prompt_of(8) + choice["token_ids"]]))
        .logits[0, 7:-1]
        .log_softmax(1)
    )
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(
        expected[range(5), choice["token_ids"]].tolist(), abs=1e-4
    )
    best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"]]
    assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-4)

    chat = local.whole(say="hi", max_tokens=9, logprobs=True, top_logprobs=3)["choices"][0]
    entries = chat["logprobs"]["content"]
    assert (
        b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace")
        == chat["message"]["content"]
    )
    for entry in entries:
        assert len(entry["top_logprobs"]) == 3
        assert entry["top_logprobs"][0]["logprob"] == entry["logprob"]


def test_even_a_random_model_keeps_to_a_schema(local):
    answer = local.whole(say="who?", response_format=schema_format(PERSON), n=4, temperature=1, seed=1)
    for choice in answer["choices"]:
        person = json.loads(choice["message"]["content"])
        assert (list(person), choice["finish_reason"]) == (["name", "age"], "stop")
        assert len(person["name"]) <= 6
        assert 0 <= person["age"] <= 99


def test_json_object_gives_an_object(local):
    closer = local.service._prompter.texts("prompt", "}", 1)[0][0]
    heard = local.hear(say="hi", response_format={"type": "json_object"}, logit_bias={str(closer): 100})
    assert (json.loads(heard.text), heard.finish) == ({}, "stop")
