"""A classifier's rewards equal transformers' logits, whether the engine runs it or not."""

import chats
import peft
import pytest
import tiny
import torch
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, BertModel

from burnish import BurnishError, GRPOConfig, RewardConfig, data
from burnish.rewards import DatasetRewards, Scorer

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ANSWERS = [" wonderful.", " a dull and tedious mess."]


def score(source, prompt="The film is", reward_tokenizer=None, answers=ANSWERS, **options):
    tokenizer, args = tiny.tokenizer(), GRPOConfig(use_cpu=True, bf16=False, **options)
    scorer = Scorer(source, tokenizer, args, reward_tokenizer)
    dataset = data.PromptDataset([{"prompt": prompt}], tokenizer, args, scorer)
    dataset.fetch([0])
    return torch.tensor(DatasetRewards(scorer, dataset).rewards([0, 0], tokenizer(answers)["input_ids"]))[
        :, 0
    ]


def logits(model, tokenizer, texts):
    with torch.no_grad():
        return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits


def test_our_families_score_as_transformers_does(family, classifier_folder, tokenizer):
    model = tiny.classifier(family, num_labels=2)
    expected = logits(model, tokenizer, ["The film is" + answer + tiny.END for answer in ANSWERS])
    torch.testing.assert_close(score(classifier_folder(family, 2), reward_label=1), expected[:, 1])
    torch.testing.assert_close(
        score(model, reward_tokenizer=tokenizer, reward_label="LABEL_0"), expected[:, 0]
    )


def test_a_chat_is_written_with_the_reward_models_template(classifier_folder, tokenizer):
    prompt = [{"role": "user", "content": "How is it?"}]
    chats = [[*prompt, {"role": "assistant", "content": answer}] for answer in ANSWERS]
    expected = logits(tiny.classifier(), tokenizer, tokenizer.apply_chat_template(chats, tokenize=False))
    torch.testing.assert_close(score(classifier_folder(), prompt), expected[:, 0])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The film is"},
        {"prompt": [chats.user("How is it?"), chats.assistant("It is")]},
        {"prompt": [chats.user("How is it?")], "system": "Be brief.", "tools": [chats.tool("rate", "film")]},
    ],
)
@pytest.mark.parametrize("pad_token", [tiny.PAD, tiny.END])
def test_a_reward_model_scores_the_tokens_that_it_was_trained_on(row, pad_token, tokenizer):
    answers = tokenizer(ANSWERS)["input_ids"]
    tokenizer.pad_token = pad_token
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{tiny.START} $A", special_tokens=[(tiny.START, 1)]
    )
    model, args = tiny.classifier(), GRPOConfig(use_cpu=True, bf16=False)
    pair = row | {"chosen": ANSWERS[0], "rejected": ANSWERS[1]}
    [(sides, _)] = data.reward_dataset([pair], tokenizer, RewardConfig()).fetch([0])
    expected = torch.cat([tiny.logits(model, ids) for ids, _ in sides])
    scorer = Scorer(model, tokenizer, args, tokenizer)
    dataset = data.PromptDataset([row], tokenizer, args, scorer)
    dataset.fetch([0])
    torch.testing.assert_close(
        torch.tensor(DatasetRewards(scorer, dataset).rewards([0, 0], answers))[:, 0], expected
    )


def test_an_encoder_saved_without_its_head_is_refused(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    folder = tiny.save(BertModel(BertConfig(vocab_size=tiny.VOCABULARY, num_labels=1, **sizes)), tmp_path)
    with pytest.raises(BurnishError, match=r"has no classifier\.bias, classifier\.weight"):
        score(folder)


def test_an_adapter_folder_is_a_reward_model(model_folder, tokenizer, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(model_folder(), num_labels=1)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    expected = logits(model, tokenizer, ["The film is" + answer + tiny.END for answer in ANSWERS])
    torch.testing.assert_close(score(tiny.save(model, tmp_path)), expected[:, 0])


def test_other_families_run_in_transformers(caplog):
    model = AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    expected = logits(
        model, AutoTokenizer.from_pretrained(SENTIMENT), ["The film is" + each for each in ANSWERS]
    )
    torch.testing.assert_close(score(SENTIMENT, reward_label="positive"), expected[:, 1])
    good, bad = score(model, answers=[answer * 300 for answer in ANSWERS], reward_label=1)
    assert good > bad
    assert "last 512 tokens" in caplog.text


@pytest.mark.parametrize(
    ("label", "problem"), [(None, "none is chosen"), (2, "2 is not"), ("good", "'good' is not")]
)
def test_several_labels_need_a_choice(label, problem, classifier_folder):
    with pytest.raises(BurnishError, match=f"LABEL_0, LABEL_1, and {problem}.*reward_label"):
        score(classifier_folder(num_labels=2), reward_label=label)


def test_a_language_model_is_not_a_reward_model(model_folder):
    with pytest.raises(BurnishError, match="no trained score head"):
        score(model_folder())
