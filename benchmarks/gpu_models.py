"""The models of the GPU benchmarks, with random weights, so that they need no network."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks import inference, models, random_models

LENGTHS = {"minilm": 128, "encoder": 4096, "long-encoder": 32_768, "gpt2": 512}
"""The encoders are MiniLM with more positions."""


def make_feed(name: str, batch: int, length: int | None = None) -> inference.Feed:
    like = "distilgpt2" if name == "gpt2" else "minilm" if name in LENGTHS else name
    return inference.make_feed(like, batch, length or LENGTHS.get(name, 0))


def torch_model(name: str) -> Any:
    """The same weights in every process. No two tensors are equal: exporters tie those."""
    if name in ("resnet18", "minilm"):
        return random_models.torch_model(name)
    import torch
    import transformers

    from benchmarks.torch_models import Logits

    class Encoder(torch.nn.Module):
        def __init__(self, bert: Any) -> None:
            super().__init__()
            self.bert = bert

        def forward(self, ids: Any, mask: Any, types: Any) -> Any:
            return self.bert(ids, mask, types).last_hidden_state

    class Decoder(Logits):
        def forward(self, x: Any) -> Any:
            # Without a mask it looks for packed sequences, in a way that cannot be exported.
            return self.model(x, attention_mask=torch.ones_like(x), use_cache=False).logits

    torch.manual_seed(0)
    library: Any = transformers
    model: Any
    if name == "vit":
        model = Logits(library.ViTForImageClassification(library.ViTConfig(num_labels=1000)))
    elif name == "gpt2":
        model = Decoder(library.GPT2LMHeadModel(library.GPT2Config(n_layer=6)))
    else:
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
        config = library.BertConfig(
            num_hidden_layers=6, max_position_embeddings=LENGTHS[name], **sizes
        )
        model = Encoder(library.BertModel(config, add_pooling_layer=False))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    return model.eval()


def model_path(name: str) -> str:
    def export(target: Path) -> None:
        import torch

        feed = make_feed(name, 2, 16)
        axes = {0: "batch", 1: "length"} if name in LENGTHS else {0: "batch"}
        torch.onnx.export(
            torch_model(name),
            tuple(map(torch.from_numpy, feed.values())),
            target,
            input_names=list(feed),
            dynamic_axes=dict.fromkeys(feed, axes),
            opset_version=17,
            dynamo=False,
        )

    if name in ("resnet18", "minilm"):
        return random_models.model_path(name)
    return str(models.cached(f"{name}-random", export))


def int8_path(name: str) -> str:
    """From ONNX Runtime's quantisers: dynamic for text, and QDQ for images."""

    def quantize(target: Path) -> None:
        from benchmarks.quantizers import with_onnx_runtime

        form = "int8-dynamic" if name in LENGTHS else "int8"
        with_onnx_runtime(Path(model_path(name)), target, form, [make_feed(name, 8)])

    return str(models.cached(f"{name}-random-int8", quantize))
