"""Vision-language models train on TRL's `image` and `images` columns."""

import io

import datasets
import peft
import pytest
import runs
import tiny
import torch
import traces
import transformers
import trl
import vision

from burnish import BurnishError

pytestmark = pytest.mark.every_device

every_family = pytest.mark.parametrize("name", vision.FAMILIES)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return vision.save("llava", tmp_path_factory.mktemp("llava"))


def losses(trainer):
    trainer.train()
    return [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]


def first_loss(model, folder, rows, options=None, kind="SFT", **arguments):
    settings = {"max_steps": 1, "train_sampling_strategy": "sequential"} | (options or {})
    return losses(runs.trainer(kind, model, folder, settings, train_dataset=rows, **arguments))[0]


@every_family
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_losses_equal_trls(kind, name, tmp_path):
    folder, rows = vision.save(name, tmp_path / "model"), datasets.Dataset.from_list(vision.rows(kind))
    options = traces.settings(kind, {"max_length": None})
    found = losses(runs.trainer(kind, folder, tmp_path / "ours", options, train_dataset=rows))
    args = getattr(trl, f"{kind}Config")(
        str(tmp_path / "theirs"), gradient_checkpointing=False, **options | {"use_cpu": True}
    )
    expected = losses(getattr(trl, f"{kind}Trainer")(folder, args=args, train_dataset=rows))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


def two_rounds(**first_answer):
    """Both questions have images, and the answers are alike, so only its position tells them apart."""
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "It is red."}]}
    answer = {"role": "assistant", "content": [{"type": "text", "text": "It is red."}]}
    return {
        "images": [vision.image("red"), vision.image("blue", (16, 32))],
        "messages": [question, answer | first_answer, question, answer],
    }


@every_family
@pytest.mark.parametrize("has_blocks", [False, True])
@pytest.mark.parametrize("weight", [0, 1])
def test_assistant_only_loss_trains_on_the_answers_between_images(name, has_blocks, weight, tmp_path):
    model, processor = vision.build(name)
    if has_blocks:
        block = "{% if message.role == 'assistant' %}{% generation %}{{ message.content[0].text }}<|end|>"
        processor.chat_template = processor.chat_template.replace(
            "{% if message.content is string %}{{ message.content }}{% else %}",
            block + "{% endgeneration %}{% else %}",
        ).replace("{% endif %}<|end|>", "<|end|>{% endif %}")
    row = two_rounds()
    text = processor.apply_chat_template(row["messages"], tokenize=False)
    inputs = processor(text=[text], images=[row["images"]], add_special_tokens=False, return_tensors="pt")
    ids, answer = inputs.input_ids[0].tolist(), processor.tokenizer.encode("It is red.<|end|>")
    header = processor.tokenizer.encode("<|start|>assistant\n")
    starts = [at for at in range(len(ids)) if ids[:at][-len(header) :] == header]
    assert len(starts) == 2
    labels = torch.full_like(inputs.input_ids, -100)
    for start in starts[1 - weight :]:
        labels[0, start : start + len(answer)] = torch.tensor(answer)
    expected = model(**inputs, labels=labels).loss.item()

    options = {"assistant_only_loss": True, "max_length": None}
    found, _ = first_loss(model, tmp_path, [two_rounds(weight=weight)], options, processing_class=processor)
    assert found == pytest.approx(expected, rel=1e-4)


@every_family
def test_assistant_only_loss_changes_nothing_for_a_completion(name, tmp_path):
    folder, rows = vision.save(name, tmp_path / "model"), vision.rows("SFT")
    found = first_loss(folder, tmp_path, rows, {"assistant_only_loss": True})
    assert found == first_loss(folder, tmp_path, rows)


@every_family
def test_generation_equals_transformers_and_a_group_encodes_its_images_once(name, tmp_path, caplog):
    (model, processor), encoded = vision.build(name), []
    model.get_encoder(modality="image").register_forward_hook(
        lambda *_: encoded.append(torch.is_grad_enabled())
    )
    options = {"per_device_train_batch_size": 8, "max_steps": 2}
    counts = []
    callbacks = [
        runs.at(event, step, lambda: counts.append(list(encoded)))
        for event, step in [("step_begin", 1), ("step_end", 2)]
    ]
    run = runs.trainer(
        "GRPO",
        model,
        tmp_path,
        options,
        train_dataset=vision.rows("GRPO")[:2],
        processing_class=processor,
        reward_funcs=traces.varied,
        callbacks=callbacks,
    )
    run.train()
    assert counts[1][len(counts[0]) :] == [False, False, True, True]
    assert "with images" not in caplog.text

    chats = [
        [
            {
                "role": "user",
                "content": [{"type": "image", "image": row["images"][0]}, {"type": "text", "text": "What?"}],
            }
        ]
        for row in vision.rows("GRPO")[:3]
    ]
    found = run.generate(
        [*chats, vision.chat("user", "No image")], temperature=0, max_new_tokens=5, stop_token_ids=[]
    )
    for chat, text in zip(chats, found, strict=False):
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(model.device)
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=5, eos_token_id=None)[
            0, inputs.input_ids.shape[1] :
        ]
        assert text == processor.decode(tokens, skip_special_tokens=True)


def test_a_tiny_model_learns_to_name_the_colour_with_grpo(llava, tmp_path):
    """An answer is one token, and its colour is its id's remainder by three."""
    names = list(vision.COLOURS)

    def is_right(completion_ids, colour, **_):
        return [
            float(names[ids[0] % 3] == wanted) for ids, wanted in zip(completion_ids, colour, strict=True)
        ]

    rows = [
        {"image": vision.image(colour), "prompt": vision.chat("user", "Colour?"), "colour": colour}
        for colour in names
    ]
    options = {
        "max_steps": 120,
        "per_device_train_batch_size": 48,
        "num_generations": 16,
        "max_completion_length": 1,
        "learning_rate": 2e-3,
        "log_completions": True,
        "num_completions_to_print": 0,
    }
    run = runs.trained("GRPO", llava, tmp_path, options, train_dataset=rows, reward_funcs=is_right)
    rewards = [entry["reward"] for entry in run.state.log_history if "reward" in entry]
    assert rewards[0] < 0.55
    assert sum(rewards[-5:]) / 5 > 0.9


def test_every_way_to_give_an_image_reads_alike(llava, tmp_path):
    picture, answer = vision.image("red"), vision.chat("assistant", "Red.")
    picture.save(path := tmp_path / "red.png")
    picture.save(encoded := io.BytesIO(), "PNG")

    def asking(*parts):
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}, *answer]

    plain = {"messages": [*vision.chat("user", "What?"), *answer]}
    forms = [
        [plain | {"image": picture}],
        [plain | {"images": [str(path)]}],
        [plain | {"image": {"bytes": encoded.getvalue(), "path": None}}],
        [{"messages": asking({"type": "image", "text": None}), "images": [picture.convert("RGBA")]}],
        [{"messages": asking({"type": "image", "image": picture})}],
        datasets.Dataset.from_list([plain | {"image": picture}]).to_iterable_dataset(),
    ]
    expected = first_loss(llava, tmp_path / "run", forms[0])
    assert [first_loss(llava, tmp_path / "run", rows) for rows in forms[1:]] == [pytest.approx(expected)] * 5
    for other in (plain | {"image": vision.image("blue")}, plain):
        assert first_loss(llava, tmp_path / "run", [other]) != pytest.approx(expected)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_a_row_whose_images_would_be_cut_is_dropped(kind, mode, llava, tmp_path, caplog):
    rows, options = vision.rows(kind), {"max_length": 44, "truncation_mode": mode}
    assert first_loss(llava, tmp_path, rows, options, kind) == first_loss(
        llava, tmp_path, rows[:3], options, kind
    )
    assert "1 of 4 rows (the first is row 4): dropped" in caplog.text


def test_a_prompt_is_never_cut_through_its_image(llava, tmp_path, caplog):
    def run(limit):
        return first_loss(
            llava,
            tmp_path,
            vision.rows("GRPO"),
            {"max_prompt_length": limit},
            "GRPO",
            reward_funcs=traces.varied,
        )

    assert run(20) == run(None)
    assert "would cut its images" in caplog.text


@pytest.mark.parametrize("adapter", [None, peft.LoraConfig(target_modules="all-linear")])
def test_a_frozen_vision_tower_stays_and_the_model_is_saved_with_its_processor(adapter, llava, tmp_path):
    run = runs.trainer(
        "SFT",
        llava,
        tmp_path,
        {"freeze_vision_tower": True},
        train_dataset=vision.rows("SFT"),
        peft_config=adapter,
    )
    before = runs.weights(run)
    run.train()
    changed = runs.changed(before, runs.weights(run))
    assert any("projector" in name for name in changed)
    assert not any("vision_tower" in name for name in changed)
    run.save_model()
    inputs = transformers.AutoProcessor.from_pretrained(tmp_path)(
        text="<image>?", images=vision.image("red"), return_tensors="pt"
    )
    saved = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    torch.testing.assert_close(
        saved(**inputs).logits, run.model(**inputs.to(run.model.device)).logits.cpu(), rtol=1e-4, atol=1e-4
    )


def test_a_rollout_with_images_resumes_between_its_updates(llava, tmp_path):
    options = {
        "max_steps": 3,
        "num_iterations": 2,
        "save_strategy": "steps",
        "save_steps": 1,
        "full_determinism": True,
    }

    def run(name, resume=None, rows=None):
        trainer = runs.trainer(
            "GRPO",
            llava,
            tmp_path / name,
            options,
            train_dataset=rows or vision.rows("GRPO"),
            reward_funcs=traces.varied,
        )
        trainer.train(resume)
        return runs.weights(trainer)

    unbroken, checkpoint = run("first"), str(tmp_path / "first/checkpoint-1")
    torch.testing.assert_close(run("second", checkpoint), unbroken, rtol=0, atol=0)
    repainted = [
        row | {"images": [each.point(lambda value: value // 2) for each in row["images"]]}
        for row in vision.rows("GRPO")
    ]
    with pytest.raises(BurnishError, match="the dataset has other rows"):
        run("third", checkpoint, repainted)


PLACE = [{"role": "user", "content": [{"type": "image"}, {"type": "image"}]}]


@pytest.mark.parametrize(
    "change, options, message",
    [
        ({"images": ["missing.png"]}, {}, "an image that cannot be read"),
        ({"images": [b"not an image"]}, {}, "an image that cannot be read"),
        ({"images": ["https://example.invalid/a.png"]}, {}, "fetches no URL"),
        ({"images": [3]}, {}, "has 3 as an image"),
        ({"prompt": PLACE}, {}, "1 images, but 2 places"),
        ({"image": vision.image("red")}, {}, "both `image` and `images`"),
        ({"prompt": "What?", "completion": " Red."}, {}, "the processor refuses|no place for them"),
        ({"input_ids": [5, 6]}, {}, "beside its token ids"),
        ({}, {"packing": True}, "cannot be packed"),
    ],
)
def test_a_bad_row_is_named(change, options, message, llava, tmp_path):
    with pytest.raises(BurnishError, match=f"Row 1 .*({message})"):
        first_loss(llava, tmp_path, [vision.rows("SFT")[0] | change], options)


def test_images_need_a_processor_and_a_model_that_reads_them(llava, model_folder, tmp_path):
    with pytest.raises(BurnishError, match="Pass the model's processor"):
        first_loss(llava, tmp_path, vision.rows("SFT"), processing_class=tiny.tokenizer())
    with pytest.raises(BurnishError, match="images need a vision-language model"):
        first_loss(model_folder("llama"), tmp_path, vision.rows("SFT"))
    with pytest.raises(BurnishError, match="has no vision tower"):
        first_loss(model_folder("llama"), tmp_path, runs.TEXTS, {"freeze_vision_tower": True})
