"""Tiny configurations of real architectures, from transformers, peft and timm."""

import importlib.util
import sys
from functools import cache, partial
from unittest import mock

import peft
import transformers
from torch import nn

_WIDTH = dict(hidden_size=32, num_hidden_layers=1)
_ENCODER = _WIDTH | dict(intermediate_size=48, num_attention_heads=2)
_TEXT = _ENCODER | dict(vocab_size=80, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_DECODER = _TEXT | dict(num_key_value_heads=2)
_EXPERTS = _DECODER | dict(num_local_experts=16, num_experts_per_tok=2)
_IMAGE = _ENCODER | dict(image_size=16, patch_size=4)
_SEQ2SEQ = dict(vocab_size=80, d_model=32, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_SEQ2SEQ |= {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in dict(layers=1, attention_heads=2, ffn_dim=48).items()
}


def hugging_face(name, **config):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**config))


@cache
def _timm():
    """timm imports torchvision and PIL for its data loaders, which a model does not need."""
    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (nn.Module,), {}))
    stand_in.__version__ = "10.0"
    parts = ("", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional")
    names = ["PIL", *(f"torchvision{part}" for part in parts)]
    missing = [name for name in names if not importlib.util.find_spec(name.partition(".")[0])]
    sys.modules.update(dict.fromkeys(missing, stand_in))
    try:
        return importlib.import_module("timm")
    finally:
        for name in missing:
            del sys.modules[name]


def timm(name, **config):
    return _timm().create_model(name, **config)


def lora(rank):
    config = peft.LoraConfig(r=rank, target_modules=["q_proj", "embed_tokens", "lm_head"])
    return peft.get_peft_model(hugging_face("LlamaForCausalLM", **_DECODER), config)


def with_value_head():
    policy = hugging_face("LlamaForCausalLM", **_DECODER)
    return nn.ModuleDict(dict(policy=policy, value=nn.Linear(32, 1)))


def _hf(name, config, **more):
    return partial(hugging_face, name, **config | more)


_VIT = dict(img_size=16, patch_size=4, embed_dim=32, depth=1, num_heads=2, num_classes=20)
ARCHITECTURES = {
    "llama": _hf("LlamaForCausalLM", _DECODER),
    "llama-headless": _hf("LlamaModel", _DECODER),
    "llama-classifier": _hf("LlamaForSequenceClassification", _DECODER, num_labels=20),
    "llama-value-head": with_value_head,
    "llama-lora": partial(lora, 16),
    "gpt2": _hf("GPT2LMHeadModel", dict(vocab_size=80, n_embd=32, n_layer=1, n_head=2)),
    "bert": _hf("BertForMaskedLM", _TEXT),
    "t5": _hf(
        "T5ForConditionalGeneration",
        dict(vocab_size=80, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2),
    ),
    "xlnet": _hf(
        "XLNetLMHeadModel", dict(vocab_size=80, d_model=32, n_layer=1, n_head=2, d_inner=48)
    ),
    "cohere": _hf("CohereForCausalLM", _DECODER, use_qk_norm=True),
    "mixtral": _hf("MixtralForCausalLM", _EXPERTS),
    "gpt-oss": _hf("GptOssForCausalLM", _EXPERTS, head_dim=16),
    "llama4": _hf("Llama4ForCausalLM", _EXPERTS, head_dim=16, intermediate_size_mlp=48),
    "switch": _hf(
        "SwitchTransformersEncoderModel",
        dict(
            vocab_size=80,
            d_model=32,
            d_kv=16,
            d_ff=48,
            num_layers=1,
            num_sparse_encoder_layers=1,
            num_heads=2,
            num_experts=2,
        ),
    ),
    "mamba": _hf("MambaForCausalLM", _WIDTH, vocab_size=80),
    "rwkv": _hf("RwkvForCausalLM", _WIDTH, vocab_size=80, num_hidden_layers=2),
    "whisper": _hf("WhisperForConditionalGeneration", _SEQ2SEQ, num_mel_bins=16),
    "wav2vec2": _hf(
        "Wav2Vec2ForCTC",
        _TEXT,
        conv_dim=(16, 16),
        conv_stride=(2, 2),
        conv_kernel=(4, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    ),
    "vit": _hf("ViTForImageClassification", _IMAGE, num_labels=20),
    "clip": _hf("CLIPModel", dict(text_config=_TEXT, vision_config=_IMAGE, projection_dim=24)),
    "timm-vit": partial(timm, "vit_tiny_patch16_224", **_VIT),
    "timm-deit": partial(timm, "deit_tiny_distilled_patch16_224", **_VIT),
    "timm-swin": partial(
        timm,
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=32,
        depths=(1, 1),
        num_heads=(2, 2),
        num_classes=20,
    ),
    "timm-convnext": partial(
        timm, "convnext_atto", depths=(1, 0, 0, 0), dims=(16,) * 4, num_classes=20
    ),
    "timm-resnet": partial(timm, "test_resnet", num_classes=20),
}
