"""A variational autoencoder of noisy copies of a few binary patterns."""

import numpy as np
import torch
import torch.nn.functional as F
import torch.utils.data
from torch import nn


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 48), nn.ELU(), nn.Dropout(), nn.Linear(48, 8))
        self.decoder = nn.Sequential(nn.Linear(4, 48), nn.SiLU(), nn.Linear(48, 64), nn.Sigmoid())

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=-1)
        code = mean + torch.randn_like(mean) * torch.exp(0.5 * log_variance)
        return self.decoder(code), mean, log_variance


def main():
    torch.manual_seed(0)
    draws = np.random.default_rng(0)
    patterns = draws.random((4, 64)) < 0.3
    data = patterns[draws.integers(4, size=256)] ^ (draws.random((256, 64)) < 0.03)
    loader = torch.utils.data.DataLoader(data.astype(np.float32), batch_size=32, shuffle=True)
    model = VAE()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=5 * len(loader))
    for epoch in range(5):
        for batch in loader:
            rebuilt, mean, log_variance = model(batch)
            divergence = 0.5 * torch.sum(mean.pow(2) + log_variance.exp() - log_variance - 1)
            error = F.binary_cross_entropy(rebuilt, batch, reduction="sum")
            loss = (error + divergence) / len(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            print(f"epoch {epoch} loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
