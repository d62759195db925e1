"""A causal transformer that learns to count, with gradient accumulation and bfloat16 autocast."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, TensorDataset

TOKENS, LENGTH, WIDTH, ACCUMULATED = 24, 12, 32, 2


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH) * 0.02)
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 64, dropout=0.1, activation="gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(
            layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False
        )
        self.head = nn.Linear(WIDTH, TOKENS)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions
        return self.head(self.encoder(x, mask=self.mask, is_causal=True))


def main():
    torch.manual_seed(0)
    starts, strides = torch.randint(TOKENS, (256, 1)), torch.randint(1, 3, (256, 1))
    text = (starts + strides * torch.arange(LENGTH + 1)) % TOKENS
    loader = DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), batch_size=16, shuffle=True)
    model = LanguageModel()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    scheduler = LambdaLR(optimizer, lambda step: min((step + 1) / 4, math.cos(step / 20)))
    scaler = torch.amp.GradScaler("cpu")
    for epoch in range(3):
        for step, (tokens, targets) in enumerate(loader, 1):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                logits = model(tokens)
                loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1)
            assert logits.dtype == torch.bfloat16
            scaler.scale(loss / ACCUMULATED).backward()
            if step % ACCUMULATED == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                optimizer.zero_grad(set_to_none=True)
            print(f"epoch {epoch} loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
