"""Train a small character-level GPT, and sample from it.

The default text is the language reference that comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import tynx
from tynx import Tensor, nn
from tynx.nn import functional as F

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 32, 64, 4, 2, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.projection = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.size()
        parts = self.qkv(self.attention_norm(x)).split(WIDTH, dim=2)
        q, k, v = (part.view(batch, length, HEADS, -1).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).contiguous().view(batch, length, WIDTH))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(tynx.arange(ids.size(1), device=ids.device))
        return self.head(self.norm(self.blocks(x)))

    @tynx.no_grad()
    def generate(self, ids: Tensor, count: int, temperature: float = 0.7) -> Tensor:
        for _ in range(count):
            logits = self(ids[:, -CONTEXT:])[:, -1] / temperature
            ids = tynx.cat([ids, tynx.multinomial(F.softmax(logits, dim=-1), 1)], dim=1)
        return ids


def python_reference() -> str:
    """Its prose, without the tables and the rules under headings."""
    lines = "".join(topics.values()).splitlines()
    prose = (line for line in lines if line[:1].isalpha())
    return " ".join(" ".join(prose).split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()

    tynx.manual_seed(0)
    text = args.text.read_text("utf-8") if args.text else python_reference()
    alphabet = sorted(set(text))
    codes = {character: code for code, character in enumerate(alphabet)}
    data = tynx.tensor([codes[character] for character in text], dtype=tynx.long)
    train, held_out = data[: len(data) * 9 // 10], data[len(data) * 9 // 10 :]

    model = GPT(len(alphabet))
    optimizer = tynx.optim.AdamW(model.parameters(), betas=(0.9, 0.99))
    scheduler = tynx.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, args.steps, pct_start=0.1)

    def loss_on(source: Tensor, batch: int) -> Tensor:
        windows = source[tynx.randint(len(source) - CONTEXT, (batch, 1)) + tynx.arange(CONTEXT + 1)]
        return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    @tynx.compile(fullgraph=True)
    def step() -> Tensor:
        optimizer.zero_grad()
        loss = loss_on(train, BATCH)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        return loss.detach()

    for number in range(1, args.steps + 1):
        loss = step()
        if number % 100 == 0:
            print(f"step {number}: loss {loss.item():.3f}")

    model.eval()
    sample = model.generate(held_out[None, :8], 200)[0].tolist()
    print(ascii("".join(alphabet[code] for code in sample)))
    with tynx.no_grad():
        print(f"held-out loss: {loss_on(held_out, 256).item():.3f}")


if __name__ == "__main__":
    main()
