import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tasks.runtime.errors import SetupError
from tests.workers.builtin.tiny import (
    WINDOW,
    Local,
    assert_as_generate,
    generate,
    load,
    prompt_of,
    reference,
    save_model,
)
from workers.builtin.architectures import DECODERS
from workers.builtin.cpu_weights import pack_linears

MIXED_LAYERS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
CONFIGS = {
    "gemma": {},
    "gemma2": MIXED_LAYERS | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": MIXED_LAYERS | {"query_pre_attn_scalar": 4},
    "gpt2": {"num_key_value_heads": 4, "scale_attn_by_inverse_layer_idx": True},
    "granite": {"attention_multiplier": 0.5, "logits_scaling": 2.0},
    "llama": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": EXPERTS | {"sliding_window": WINDOW},
    "olmo2": {},
    "phi3": {"sliding_window": WINDOW},
    "qwen2": MIXED_LAYERS | {"use_sliding_window": True},
    "qwen3": MIXED_LAYERS | {"use_sliding_window": True},
    "qwen3_moe": EXPERTS
    | {"moe_intermediate_size": 16, "use_sliding_window": True, "sliding_window": WINDOW},
    "smollm3": MIXED_LAYERS | {"use_sliding_window": True, "no_rope_layers": [0, 1]},
}


@pytest.mark.parametrize("kind", DECODERS)
def test_greedy_output_equals_generate_in_a_chunked_batch(kind, tmp_path):
    save_model(tmp_path, kind, **CONFIGS[kind])
    # Shorter and longer than the window; the last shares its start with the one before.
    prompts = [prompt_of(1), prompt_of(5, 1), prompt_of(41, 2), prompt_of(30, 2) + prompt_of(4, 3)]
    answer = Local(tmp_path, batch_tokens=13, block_size=4).whole(prompt=prompts, max_tokens=20)

    model = reference(tmp_path)
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        assert_as_generate(model, prompt, choice["token_ids"], 20)
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_the_models_own_repetition_penalty_applies_as_in_generate(tiny_model, tmp_path):
    folder = edited(tiny_model, tmp_path, "generation_config.json", repetition_penalty=1.5)
    expected = generate(reference(folder), prompt_of(60), 30)
    assert expected != generate(reference(tiny_model), prompt_of(60), 30)
    assert Local(folder).hear(prompt=prompt_of(60), max_tokens=30).token_ids == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_full(tiny_model, local, dtype):
    body = {
        "prompt": [prompt_of(20), prompt_of(15, 1)],
        "max_tokens": 3,
        "logprobs": 0,
        "logit_bias": {"9": 100},
    }
    half, full = (
        [score for choice in each.whole(**body)["choices"] for score in choice["logprobs"]["token_logprobs"]]
        for each in (Local(tiny_model, dtype=dtype), local)
    )
    assert half != full
    assert half == pytest.approx(full, abs=0.3)


def test_only_layers_that_lose_nothing_are_packed(tiny_model, tmp_path):
    assert pack_linears(reference(save_model(tmp_path, saved_as=torch.float32))) == 0
    model, tokens = reference(tiny_model), torch.tensor([prompt_of(9)])
    with torch.inference_mode():
        before = model(tokens).logits
        packed = pack_linears(model)
        assert torch.allclose(model(tokens).logits, before, atol=1e-4)
    assert packed == (15 if torch.backends.cpu.get_cpu_capability().startswith("AVX") else 0)


def test_longrope_is_served_only_up_to_where_its_angles_change(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    local = Local(tmp_path)
    assert local.service.describe()["labels"]["max_context_length"] == "32"
    assert local.hear(prompt=prompt_of(12), max_tokens=20).token_ids == generate(
        reference(tmp_path), prompt_of(12), 20
    )


def edited(model, tmp_path, name, **changes):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"model_type": "made_up"}, "architecture 'made_up'"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
    ],
)
def test_what_it_would_get_wrong_is_refused_at_load(tiny_model, tmp_path, changes, reason):
    with pytest.raises(SetupError, match=reason):
        load(edited(tiny_model, tmp_path, "config.json", **changes))


def test_missing_or_damaged_weights_are_refused(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    save_file(
        {name: w for name, w in load_file(tiny_model / file.name).items() if name != "lm_head.weight"}, file
    )
    with pytest.raises(SetupError, match=r"no weights for lm_head\.weight"):
        load(file.parent)
    file.write_bytes(b"cut short")
    with pytest.raises(SetupError, match="cannot be loaded"):
        load(file.parent)
    file.rename(file.with_name("pytorch_model.bin"))
    with pytest.raises(SetupError, match="no safetensors"):
        load(file.parent)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"device": "tpu"}, "--device"),
        ({"kv_memory": 5}, "--kv-memory"),
    ],
)
def test_impossible_settings_are_refused(tiny_model, settings, reason):
    with pytest.raises(SetupError, match=reason):
        load(tiny_model, **settings)


def test_weights_name_the_content_and_the_dtype_but_not_the_path(tiny_model, tmp_path):
    def weights(folder, **settings):
        return load(folder, **settings).describe()["weights"]

    same = weights(tiny_model)
    assert weights(shutil.copytree(tiny_model, tmp_path / "copy")) == same
    assert weights(tiny_model, dtype="bfloat16") != same
    assert weights(save_model(tmp_path / "other", seed=1)) != same
