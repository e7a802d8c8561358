"""Teach MiniLM, through LoRA and a new head, which package a sentence of documentation is from.

The sentences are the docstrings that ship with Python's standard library.
Needs `pip install huggingface_hub tokenizers onnxruntime`.
"""

import argparse
import ast
import random
import sysconfig
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tynx
from tynx import Tensor, lora, nn

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PACKAGES = ["asyncio", "email", "logging", "unittest"]
PER_PACKAGE, BATCH = 180, 16


def sentences(package: str) -> list[str]:
    """The first sentences of a package's docstrings."""
    found = set()
    for path in Path(sysconfig.get_path("stdlib"), package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                found.add(" ".join((ast.get_docstring(node) or "").split()).partition(". ")[0])
    return sorted(text for text in found if 4 <= len(text.split()) <= 24)


class Classifier(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(384, len(PACKAGES))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids, attention_mask, tynx.zeros_like(input_ids))
        mask = attention_mask[..., None].float()
        return self.head((states * mask).sum(1) / mask.sum(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantised", action="store_true", help="start from the int8 file")
    parser.add_argument("--output", type=Path, default=Path("minilm-topics.onnx"))
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    random.seed(0)
    tynx.manual_seed(0)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()  # To the longest text of each batch.
    data = []
    for label, texts in enumerate(map(sentences, PACKAGES)):
        data += [(text, label) for text in random.sample(texts, min(len(texts), PER_PACKAGE))]
    random.shuffle(data)
    held, train = data[: len(data) // 5], data[len(data) // 5 :]

    def batches(rows: list[tuple[str, int]]) -> list[tuple[Tensor, ...]]:
        rows, made = sorted(rows, key=lambda row: len(row[0])), []
        for start in range(0, len(rows), BATCH):
            texts, labels = zip(*rows[start : start + BATCH], strict=True)
            tokens = tokenizer.encode_batch(list(texts))
            columns = [t.ids for t in tokens], [t.attention_mask for t in tokens], labels
            made.append(tuple(map(tynx.tensor, columns)))
        return random.sample(made, len(made))

    name = "onnx/model_quantized.onnx" if args.quantised else "onnx/model.onnx"
    model = Classifier(tynx.load(hf_hub_download(REPOSITORY, name), trainable="auto"))
    lora.add(model.encoder, "query", "value", rank=8, alpha=16)
    optimizer = tynx.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for epoch in range(1, args.epochs + 1):
        losses = []
        for ids, mask, labels in batches(train):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids, mask), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")

    tests = batches(held)
    with tynx.no_grad():
        ours = np.concatenate([model(ids, mask).numpy() for ids, mask, _ in tests])
    lora.save(model, args.output.with_suffix(".safetensors"))
    lora.merge(model)
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
    tynx.onnx.export(model, tests[0][:2], args.output, output_names=["logits"], dynamic_axes=axes)

    session = onnxruntime.InferenceSession(args.output)
    feeds = [{"input_ids": ids.numpy(), "attention_mask": mask.numpy()} for ids, mask, _ in tests]
    theirs = np.concatenate([session.run(None, feed)[0] for feed in feeds])
    truth = np.concatenate([labels.numpy() for *_, labels in tests])
    print(
        f"ONNX Runtime's relative error: {np.linalg.norm(theirs - ours) / np.linalg.norm(ours):.1e}"
    )
    print(
        f"its accuracy on {len(truth)} held-out sentences: {np.mean(theirs.argmax(1) == truth):.3f}"
    )


if __name__ == "__main__":
    main()
