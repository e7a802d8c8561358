"""ResNet-18 and MiniLM with random weights, for machines that cannot download models."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.inference import make_feed


def torch_model(name: str) -> Any:
    """The same weights in every process. No two tensors are equal: exporters tie those."""
    import torch

    torch.manual_seed(0)
    model: Any
    if name == "resnet18":
        from benchmarks.torch_models import ResNet18

        model = ResNet18()
        for parent in list(model.modules()):
            for child, module in parent.named_children():
                if isinstance(module, torch.nn.BatchNorm2d):
                    setattr(parent, child, torch.nn.Identity())
                elif isinstance(module, torch.nn.Conv2d):
                    module.bias = torch.nn.Parameter(torch.zeros(module.out_channels))
    else:
        from transformers import BertConfig, BertModel

        sizes: dict[str, Any] = {"hidden_size": 384, "intermediate_size": 1536}
        config = BertConfig(num_hidden_layers=6, num_attention_heads=12, **sizes)

        class Encoder(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.bert = BertModel(config, add_pooling_layer=False)

            def forward(self, ids: Any, mask: Any, types: Any) -> Any:
                return self.bert(ids, mask, types).last_hidden_state

        model = Encoder()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    return model.eval()


def model_path(name: str) -> str:
    def export(target: Path) -> None:
        import torch

        feed = make_feed(name, 2)
        torch.onnx.export(
            torch_model(name),
            tuple(map(torch.from_numpy, feed.values())),
            target,
            input_names=list(feed),
            dynamic_axes={input_name: {0: "batch"} for input_name in feed},
            opset_version=17,
            dynamo=False,
        )

    return str(models.cached(f"{name}-random", export))
