"""An image and text model of transformers, as a timm classifier and the embeddings of texts.

transformers' own classifiers average the tokens. The texts match the pooled output, which is what
timm's ViT gives to its head.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional

from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError, as_user_error
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.libraries.huggingface import HuggingFace, quiet
from finetune_app.models.mapped import Weights
from finetune_app.models.origin import Architecture, Origin, local_licence

# For each model_type, a timm model of its design. The arguments then give it its sizes.
_TIMM_NAMES = {"siglip": "vit_base_patch16_siglip_224", "clip": "vit_base_patch16_clip_224"}
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh"}
_TEXTS_AT_ONCE = 64
# Patterns of transformers' names, and timm's for them. All are applied, in this order.
_RENAMINGS = {
    r"^embeddings\.patch_embedding": "patch_embed.proj",
    r"^embeddings\.position_embedding\.weight": "pos_embed",
    r"^embeddings\.class_embedding": "cls_token",
    r"^pre_layrnorm": "norm_pre",
    r"^post_layernorm": "norm",
    r"^encoder\.layers": "blocks",
    r"layer_norm": "norm",
    r"self_attn": "attn",
    r"out_proj": "proj",
    r"^head\.(attention\.)?": "attn_pool.",
    r"probe": "latent",
    r"layernorm": "norm",
}


@dataclass(frozen=True)
class Towers:
    model: Any
    tokenizer: Any
    preprocessing: Preprocessing
    architecture: Architecture  # of the image tower, in timm

    @classmethod
    def load(cls, name: str) -> "Towers":
        if not find_spec("transformers"):
            raise UserError(
                "zero-shot needs the huggingface extra: pip install transformers sentencepiece"
            )
        library = HuggingFace()
        config = ModelConfig(library="huggingface", name=name)
        with quiet():
            blueprint = library.describe(config, None, Origin())
        if blueprint.family not in _TIMM_NAMES:
            raise UserError(f"{name} is no SigLIP or CLIP model, so it cannot read names.")
        from transformers import AutoModel, AutoTokenizer

        folder = library.local_folder(config)
        problem = f"Cannot load {name}"
        with as_user_error(problem, OSError, ValueError, ImportError), quiet():
            model, report = AutoModel.from_pretrained(
                folder or name, dtype=torch.float32, output_loading_info=True
            )
            if report["missing_keys"] or not hasattr(model, "text_model"):
                raise UserError(f"{name} lacks the weights of its image or text tower.")
            tokenizer = AutoTokenizer.from_pretrained(folder or name)

        vision = model.config.vision_config
        args = {
            "img_size": vision.image_size,
            "patch_size": vision.patch_size,
            "embed_dim": vision.hidden_size,
            "depth": vision.num_hidden_layers,
            "num_heads": vision.num_attention_heads,
            "mlp_ratio": (vision.intermediate_size + 0.5) / vision.hidden_size,  # timm rounds down
            "act_layer": _ACTIVATIONS.get(vision.hidden_act, vision.hidden_act),
        }
        licence = local_licence(folder) if folder else library.licence(config)
        architecture = Architecture("timm", _TIMM_NAMES[blueprint.family], args, licence=licence)
        return cls(model.eval(), tokenizer, blueprint.preprocessing, architecture)

    def image_weights(self) -> Weights:
        """Under timm's names, without a head."""
        weights = {}
        for name, tensor in self.model.vision_model.state_dict().items():
            for pattern, replacement in _RENAMINGS.items():
                name = re.sub(pattern, replacement, name)
            weights[name] = tensor
        weights["pos_embed"] = weights["pos_embed"][None]
        if "cls_token" in weights:
            weights["cls_token"] = weights["cls_token"][None, None]

        for name in [name for name in weights if ".q_proj." in name]:
            parts = [weights.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            weights[name.replace("q_proj", "qkv")] = torch.cat(parts)
        for name in [name for name in weights if ".in_proj_" in name]:
            query, key, value = weights.pop(name).chunk(3)
            weights[name.replace("in_proj_", "q.")] = query.clone()
            weights[name.replace("in_proj_", "kv.")] = torch.cat([key, value])
        return weights

    @torch.no_grad()
    def text_embeddings(self, texts: Sequence[str]) -> torch.Tensor:
        """Unit vectors."""
        length = self.model.config.text_config.max_position_embeddings  # as SigLIP was trained
        parts = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            tokens = self.tokenizer(
                list(texts[start : start + _TEXTS_AT_ONCE]),
                padding="max_length",
                max_length=length,
                truncation=True,
                return_tensors="pt",
            )
            parts.append(self.model.get_text_features(input_ids=tokens["input_ids"]).pooler_output)
        return functional.normalize(torch.cat(parts))

    @torch.no_grad()
    def as_head(self, embeddings: torch.Tensor, typical_images: torch.Tensor) -> torch.Tensor:
        """The weights that give the model's logits for these texts, on the tower's pooled output.

        A linear head cannot divide by each image's length, which varies little and changes no
        answer. That of the typical images stands in for it.
        """
        length = self.model.get_image_features(typical_images).pooler_output.norm(dim=1).mean()
        if hasattr(self.model, "visual_projection"):
            embeddings = embeddings @ self.model.visual_projection.weight
        weight: torch.Tensor = embeddings * self.model.logit_scale.exp() / length
        return weight - weight.mean(0)
