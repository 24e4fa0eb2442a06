"""Text from `stream_reply` and `trainer.generate`."""

import devices
import pytest
import runs
import tiny
import torch

from burnish import BurnishError
from burnish.generation import stream_reply

pytestmark = pytest.mark.every_device

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is the cat?"}]
GREEDY = {"temperature": 0, "max_new_tokens": 12}


def stream(model, prompt, **options):
    pieces = []
    stream_reply(model, prompt, use_cpu=devices.use_cpu(), bf16=False, write=pieces.append, **options)
    return pieces


def greedy_text(module, prompt):
    tokenizer = tiny.tokenizer()
    text = (
        prompt
        if isinstance(prompt, str)
        else tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    )
    encoded = tokenizer(text, return_tensors="pt").to(module.device)
    tokens = module.generate(**encoded, do_sample=False, max_new_tokens=GREEDY["max_new_tokens"])
    return tokenizer.decode(tokens[0, encoded["input_ids"].shape[1] :], skip_special_tokens=True)


def test_the_streamed_reply_is_transformers_greedy_one(family, model_folder):
    pieces = stream(model_folder(family), CHAT[1]["content"], system=CHAT[0]["content"], **GREEDY)
    assert "".join(pieces) == greedy_text(tiny.model(family), CHAT).rstrip("\N{REPLACEMENT CHARACTER}")


def test_a_character_of_several_tokens_is_streamed_in_one_piece(tokenizer, tmp_path):
    # With its layers silenced, the model maps each token to the one that follows it here.
    tokenizer.chat_template = None
    tokens = tokenizer(f"a語é{tiny.END}b")["input_ids"]
    assert len(set(tokens)) == len(tokens) == 8
    module = tiny.model().requires_grad_(False)
    for name, parameter in module.named_parameters():
        parameter.fill_("norm" in name)
    module.model.embed_tokens.weight[tokens[:-1]] = module.lm_head.weight[tokens[1:]] = torch.eye(7, 32)
    module.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert stream(tmp_path, "a", **GREEDY) == ["語", "é"]
    with pytest.raises(BurnishError, match="no chat template"):
        stream(tmp_path, "a", system="Be brief.")


def test_the_seed_fixes_the_sample(model_folder):
    first, again, other = (
        stream(model_folder(), "Hello", max_new_tokens=12, seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("lora", [None, {"target_modules": "all-linear"}], ids=["whole", "adapter"])
def test_the_trainer_its_model_and_its_folder_give_the_same_text(lora, model_folder, tmp_path):
    run = runs.trained("SFT", model_folder(), tmp_path, {"learning_rate": 0.05}, peft_config=lora)
    run.save_model()
    texts = run.generate(["The sky", CHAT[1:]], **GREEDY)
    assert texts == [greedy_text(run.model, "The sky"), greedy_text(run.model, CHAT[1:])]
    assert texts[1] != greedy_text(tiny.model(), CHAT[1:])
    streamed = "".join(stream(tmp_path, CHAT[1]["content"], **GREEDY))
    assert streamed == texts[1].rstrip("\N{REPLACEMENT CHARACTER}")


def test_an_rl_trainer_samples_by_its_config(model_folder, tmp_path):
    run = runs.trainer("GRPO", model_folder(), tmp_path, {"top_k": 1, "max_completion_length": 12})
    assert run.generate(["The sky"]) == [greedy_text(run.model, "The sky")]
    assert len(set(run.generate(["The sky", "Rain"], top_k=0, num_generations=3))) == 6


def test_bad_requests_are_named(model_folder, tmp_path):
    run = runs.trainer("SFT", model_folder(), tmp_path)
    with pytest.raises(BurnishError, match="nearest is temperature"):
        run.generate(["The sky"], temprature=0)
    with pytest.raises(BurnishError, match="must be a list"):
        run.generate("The sky")
    with pytest.raises(ValueError, match="top_p"):
        run.generate(["The sky"], top_p=2)
