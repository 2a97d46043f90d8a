"""Tiny SigLIP and CLIP models with random weights, saved as transformers saves them."""

import pytest
import torch

WORDS = ["<pad>", "<unk>", "<eos>", "red", "green", "blue", "a", "photo", "of", "sky"]


def image_text_model(folder, family="Siglip"):
    hf = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    sizes = {
        "hidden_size": 24,
        "intermediate_size": 43,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(hf, f"{family}Config")(
        text_config=sizes | tokens | {"max_position_embeddings": 12},
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
    )
    torch.manual_seed(0)
    model = getattr(hf, f"{family}Model")(config)
    with torch.no_grad():
        for parameter in model.parameters():  # so that no bias is 0, and no norm is plain
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)

    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", None, [("<eos>", 2)])
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(
        folder
    )
    hf.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder
