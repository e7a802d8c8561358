"""The parameters of an export are those that PyTorch trains, no more and no fewer."""

import warnings
from collections import Counter

import pytest
import torch
import transformers as hf
from torch import nn

import tynx

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 24}
TEXT = SIZES | {"vocab_size": 50, "use_cache": False}
SEQ2SEQ = {"vocab_size": 50, "d_model": 16, "use_cache": False, "pad_token_id": 0}
SEQ2SEQ |= {
    f"{side}coder_{k}": n
    for side in ("en", "de")
    for k, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
IDS, IMAGE = {"input_ids": torch.arange(3, 9)[None]}, {"pixel_values": torch.randn(1, 3, 32, 32)}
BOTH = IDS | {"decoder_input_ids": torch.arange(3, 7)[None]}


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.norm, self.log_std = nn.BatchNorm1d(4, affine=False), nn.Parameter(torch.zeros(4))
        for layer in self.layers[::2]:
            nn.init.zeros_(layer.bias)

    def forward(self, x):
        return self.layers(self.norm(x)) + x * self.log_std.exp()


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 6))
        nn.init.zeros_(self.tower[0].bias)

    def forward(self, x):
        return self.tower(x) * self.tower(x.tanh())


def stack():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True), 2)


MODELS = {
    "bert": (lambda: hf.BertModel(hf.BertConfig(**TEXT)), IDS),
    "albert": (lambda: hf.AlbertModel(hf.AlbertConfig(embedding_size=8, **TEXT)), IDS),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_inner=24, **TEXT)), IDS),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), IDS),
    "marian": (lambda: hf.MarianModel(hf.MarianConfig(**SEQ2SEQ)), BOTH),
    "vit": (lambda: hf.ViTModel(hf.ViTConfig(image_size=32, patch_size=8, **SIZES)), IMAGE),
    "convnext": (
        lambda: hf.ConvNextModel(
            hf.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[1, 1])
        ),
        IMAGE,
    ),
    "resnet": (
        lambda: hf.ResNetModel(
            hf.ResNetConfig(
                embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"
            )
        ),
        IMAGE,
    ),
    "policy": (Policy, {"x": torch.randn(2, 4)}),
    "siamese": (Siamese, {"x": torch.randn(2, 4)}),
    "copied layers": (stack, {"src": torch.randn(1, 5, 8)}),
}


class FirstOutput(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        return result if isinstance(result, torch.Tensor) else result[0]


@pytest.mark.parametrize("is_fresh", [True, False], ids=["fresh", "trained"])
@pytest.mark.parametrize("name", MODELS)
def test_the_same_tensors_train(name, is_fresh, tmp_path):
    build, feed = MODELS[name]
    torch.manual_seed(0)
    module = FirstOutput(build(), list(feed)).eval()
    for parameter in module.parameters():
        parameter.data += (
            0.1 * torch.randn_like(parameter) * (parameter.requires_grad and not is_fresh)
        )
    module(*feed.values()).sum().backward()
    with warnings.catch_warnings(action="ignore"):
        # Folding would merge batch norm's weights into the convolutions'.
        options = {"dynamo": name in ("gpt2", "llama"), "do_constant_folding": name != "resnet"}
        options["optimize"] = not is_fresh  # It would drop the biases that are zero.
        torch.onnx.export(module, tuple(feed.values()), tmp_path / "model.onnx", **options)
    loaded = tynx.load(tmp_path / "model.onnx", trainable="auto")
    ours = Counter(p.numel() for p in loaded.parameters())
    assert ours == Counter(p.numel() for p in module.parameters() if p.grad is not None)
