"""Tiny models, built from configs and trained with AdamW."""

import functools
import sys
from unittest import mock

import torch

_TEXT = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}
_HEADS = {**_TEXT, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {**_HEADS, "num_experts_per_tok": 2}
_SEQ2SEQ = {
    **_TEXT,
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 16),
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "decoder_start_token_id": 0,
}
_T5 = {"vocab_size": 48, "d_model": 16, "d_ff": 16, "num_layers": 1, "decoder_start_token_id": 0}
_CAUSAL = {
    **dict.fromkeys(["gpt2", "gpt_neox", "bloom", "falcon", "phi", "gpt_bigcode"], _TEXT),
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "olmo2"], _HEADS),
    "opt": {**_TEXT, "ffn_dim": 16, "word_embed_proj_dim": 16},
    "gptj": {**_TEXT, "rotary_dim": 4},
    "mamba": {**_TEXT, "state_size": 4},
    "rwkv": {**_TEXT, "num_hidden_layers": 2},
    "mixtral": {**_EXPERTS, "num_local_experts": 4, "router_jitter_noise": 0.1},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 16},
}
_MASKED = dict.fromkeys(
    ["bert", "roberta", "albert", "electra", "distilbert", "deberta-v2", "modernbert"], _TEXT
)
_VISION = {
    "vit": {**_TEXT, "image_size": 32},
    "beit": {**_TEXT, "image_size": 32, "use_relative_position_bias": True},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
}
_VIT = {"img_size": 32, "embed_dim": 16, "depth": 1, "num_heads": 2}
_TIMM = {
    **{f"test_{name}": {} for name in ("resnet", "efficientnet", "byobnet", "nfnet", "convnext")},
    **dict.fromkeys(
        [
            "vit_tiny_patch16_224",
            "deit_tiny_distilled_patch16_224",
            "beit_base_patch16_224",
            "eva02_tiny_patch14_224",
            "xcit_nano_12_p16_224",
        ],
        _VIT,
    ),
    "mobilenetv3_small_050": {},
    "regnetx_002": {},
    "swin_tiny_patch4_window7_224": {
        "img_size": 32,
        "embed_dim": 8,
        "window_size": 4,
        "depths": (2, 2),
        "num_heads": (2, 2),
    },
}


def _case(make, loss, **others):
    """`loss` takes the model, and what each of `others` has made."""

    def step(tree):
        value = loss(tree["model"], **{name: tree[name] for name in others})
        value.backward()
        tree["optimizer"].step()
        tree["optimizer"].zero_grad()
        return value

    def case():
        model = make().train()
        tree = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        return tree | {name: other(model) for name, other in others.items()}, step

    return case


def _text_loss(model):
    tokens = torch.randint(1, 48, (2, 8))
    return model(input_ids=tokens, labels=tokens).loss


def _images(size=32):
    return torch.randn(2, 3, size, size)


def _from_config(task, name, settings):
    import transformers

    config = transformers.AutoConfig.for_model(name, **settings)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def of_transformers():
    def image_loss(model):
        return model(_images(), labels=torch.randint(2, (2,))).loss

    tasks = {
        "CausalLM": (_CAUSAL, _text_loss),
        "MaskedLM": (_MASKED, _text_loss),
        "Seq2SeqLM": ({"t5": _T5, "bart": _SEQ2SEQ, "pegasus": _SEQ2SEQ}, _text_loss),
        "ImageClassification": (_VISION, image_loss),
    }
    return {
        name: _case(functools.partial(_from_config, task, name, settings), loss)
        for task, (configs, loss) in tasks.items()
        for name, settings in configs.items()
    }


def _import_timm():
    """It imports torchvision, which pins a torch, for transforms and a layer that go unused."""
    parts = ("", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")
    stand_ins = {f"torchvision{part}": mock.MagicMock() for part in parts}
    sys.modules.update(stand_ins)
    try:
        import timm
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return timm


def of_timm():
    timm = _import_timm()

    def make(name):
        return timm.create_model(name, num_classes=4, drop_path_rate=0.1, **_TIMM[name])

    def loss(model):
        return model(_images()).square().mean()

    return {name: _case(functools.partial(make, name), loss) for name in _TIMM}


def of_diffusers():
    import diffusers
    from diffusers.training_utils import EMAModel

    blocks = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
    coder = {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    }

    def unet(cls=diffusers.UNet2DModel, attention="Attn", **settings):
        down, up = (f"{attention}DownBlock2D", "DownBlock2D"), ("UpBlock2D",) * 2
        return cls(8, 3, 3, down_block_types=down, up_block_types=up, **blocks, **settings)

    def denoise(model, noise_schedule, ema=None, **conditions):
        if ema:
            ema.step(model.parameters())
        noise, times = _images(8), torch.randint(1000, (2,))
        noisy = noise_schedule.add_noise(_images(8), noise, times)
        return (model(noisy, timestep=times, **conditions).sample - noise).square().mean()

    def reconstruct(model, **options):
        return (model(images := _images(8), **options).sample - images).square().mean()

    def denoiser(make, schedule=diffusers.DDPMScheduler, loss=denoise, **others):
        return _case(make, loss, noise_schedule=lambda _: schedule(), **others)

    return {
        "unet": denoiser(unet),
        "unet_ema": denoiser(unet, diffusers.DDIMScheduler, ema=lambda m: EMAModel(m.parameters())),
        "unet_fourier": denoiser(lambda: unet(time_embedding_type="fourier")),
        "unet_condition": denoiser(
            lambda: unet(diffusers.UNet2DConditionModel, "CrossAttn", cross_attention_dim=8),
            loss=functools.partial(denoise, encoder_hidden_states=torch.ones(2, 3, 8)),
        ),
        "dit": denoiser(
            lambda: diffusers.DiTTransformer2DModel(2, 8, 3, num_layers=1, sample_size=8),
            loss=functools.partial(denoise, class_labels=torch.arange(2)),
        ),
        "vae": _case(
            lambda: diffusers.AutoencoderKL(**coder, **blocks),
            functools.partial(reconstruct, sample_posterior=True),
        ),
        "vqvae": _case(lambda: diffusers.VQModel(**coder, **blocks), reconstruct),
    }


def of_peft():
    import peft

    layers = {"target_modules": ["q_proj", "v_proj"]}
    configs = {
        "lora": (peft.LoraConfig, {**layers, "r": 2, "lora_dropout": 0.1}),
        "dora": (peft.LoraConfig, {**layers, "r": 2, "use_dora": True}),
        "adalora": (peft.AdaLoraConfig, {**layers, "init_r": 4, "target_r": 2, "total_step": 20}),
        "ia3": (peft.IA3Config, {}),
        "loha": (peft.LoHaConfig, {**layers, "r": 2}),
        "lokr": (peft.LoKrConfig, {**layers, "r": 2}),
        "oft": (peft.OFTConfig, {**layers, "oft_block_size": 4}),
        "vera": (peft.VeraConfig, {**layers, "r": 2}),
        "prompt": (peft.PromptTuningConfig, {"num_virtual_tokens": 2}),
        "prefix": (peft.PrefixTuningConfig, {"num_virtual_tokens": 2}),
    }

    def make(cls, settings):
        base = _from_config("CausalLM", "llama", _HEADS)
        return peft.get_peft_model(base, cls(task_type="CAUSAL_LM", **settings))

    return {n: _case(functools.partial(make, *each), _text_loss) for n, each in configs.items()}


def of_vector_quantize():
    import vector_quantize_pytorch as vq

    book = {"dim": 8, "codebook_size": 16}
    layers = {
        "ema": lambda: vq.VectorQuantize(**book),
        "kmeans": lambda: vq.VectorQuantize(**book, kmeans_init=True, threshold_ema_dead_code=2),
        "cosine": lambda: vq.VectorQuantize(**book, use_cosine_sim=True),
        "inner_optimizer": lambda: vq.VectorQuantize(
            **book,
            learnable_codebook=True,
            ema_update=False,
            in_place_codebook_optimizer=torch.optim.Adam,
        ),
        "residual": lambda: vq.ResidualVQ(**book, num_quantizers=3, quantize_dropout=True),
        "fsq": lambda: vq.FSQ([3, 3], dim=8),
        "lfq": lambda: vq.LFQ(**book),
        "sim": lambda: vq.SimVQ(**book),
    }

    def make(layer):
        return torch.nn.Sequential(torch.nn.Linear(8, 8), layer())

    def loss(model):
        return (model(batch := torch.randn(2, 16, 8))[0] - batch).square().mean()

    return {name: _case(functools.partial(make, layer), loss) for name, layer in layers.items()}
