"""Tiny random vision-language models with their processors, and rows with images of one colour."""

import tiny
import transformers
from PIL import Image

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
FAMILIES = ["llava", "gemma3", "qwen2_5_vl", "idefics3"]
# These have a native language model.
NESTED = {
    "gemma3": "gemma3_text",
    "mistral3": "ministral3",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_TEXT = {
    "vocab_size": tiny.VOCABULARY + 8,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}


def _tokenizer(image, **special):
    """`image` is what the chat template writes for one."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.tokenizer().backend_tokenizer,
        pad_token=tiny.PAD,
        eos_token=tiny.END,
        extra_special_tokens=special,
    )
    parts = (
        "{% for part in message.content %}{{ '"
        + image
        + "' if part.type == 'image' else part.text }}{% endfor %}"
    )
    template = (
        "{% for message in messages %}<|start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}"
        + parts
        + "{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    return tokenizer, template


def _llava():
    tokenizer, template = _tokenizer("<image>", image_token="<image>")
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    config = transformers.LlavaConfig(
        vision_config=_VISION | {"model_type": "clip_vision_model"},
        text_config=_TEXT | {"model_type": "llama"},
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    return config, processor


def _gemma3():
    tokenizer, template = _tokenizer("<boi>", image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=4)
    ids = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi")}
    text = _TEXT | {
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    return transformers.Gemma3Config(
        text_config=text, vision_config=_VISION | {"vision_use_head": False}, mm_tokens_per_image=4, **ids
    ), processor


def _qwen2_5_vl():
    names = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    tokenizer, template = _tokenizer("<|vision_start|><|image_pad|><|vision_end|>", **names)
    images = transformers.Qwen2VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=1024)
    processor = transformers.Qwen2_5_VLProcessor(
        images, tokenizer, transformers.Qwen2VLVideoProcessor(), chat_template=template
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 32,
        "window_size": 16,
        "fullatt_block_indexes": [1],
    }
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in names}
    return transformers.Qwen2_5_VLConfig(
        text_config=_TEXT | {"rope_parameters": rope}, vision_config=vision, **ids
    ), processor


def _idefics3():
    tokenizer, template = _tokenizer("<image>")
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 16}, max_image_size={"longest_edge": 16}, do_image_splitting=False
    )
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    config = transformers.Idefics3Config(
        vision_config=_VISION,
        text_config=_TEXT | {"model_type": "llama"},
        image_token_id=processor.image_token_id,
        scale_factor=2,
        pad_token_id=0,
    )
    return config, processor


def build(family):
    """Returns a float32 model and its processor."""
    config, processor = globals()[f"_{family}"]()
    return tiny.randomise(transformers.AutoModelForImageTextToText.from_config(config)).eval(), processor


def nested(family):
    """A model with no processor, around one of `tiny`'s."""
    text = tiny.config(NESTED[family]).to_dict() | (
        {"final_logit_softcapping": None} if family == "gemma3" else {}
    )
    qwen = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    tower = qwen | {"num_position_embeddings": 16} if family.startswith("qwen") else _VISION
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower)
    return tiny.randomise(transformers.AutoModelForImageTextToText.from_config(config)).eval()


def save(family, folder):
    for part in build(family):
        part.save_pretrained(folder)
    return str(folder)


def image(colour, size=(16, 16)):
    return Image.new("RGB", size, COLOURS[colour])


def chat(role, text):
    return [{"role": role, "content": text}]


def rows(kind):
    """The images differ in size, and the last row has two."""
    colours = [["red"], ["green"], ["blue"], ["red", "blue"]]
    answers = {
        "SFT": lambda colour: {"completion": chat("assistant", f"It is {colour}.")},
        "DPO": lambda colour: {
            "chosen": chat("assistant", f"It is {colour}."),
            "rejected": chat("assistant", "No."),
        },
    }.get(kind, lambda colour: {"colour": colour})
    return [
        {
            "images": [image(each, (16, 16 + 8 * at)) for each in names],
            "prompt": chat("user", "Name a colour" + "!" * at),
            **answers(names[0]),
        }
        for at, names in enumerate(colours)
    ]
