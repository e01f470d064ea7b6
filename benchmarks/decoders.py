"""The trained decoders that the benchmarks of latent geometry share."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

DECODERS = [(2, nn.ELU), (8, nn.Tanh), (8, nn.ReLU)]


def train(latents: int, activation: type[nn.Module]) -> tuple[nn.Module, Tensor]:
    """A digits VAE's decoder, and the [1,797, latents] codes of its data, shuffled."""
    torch.manual_seed(0)
    images = torch.tensor(load_digits().data / 16).float()
    encoder = nn.Sequential(nn.Linear(64, 128), activation(), nn.Linear(128, 2 * latents))
    decoder = nn.Sequential(nn.Linear(latents, 64), activation(), nn.Linear(64, 128), activation(), nn.Linear(128, 64))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3, fused=True)
    for _ in range(1500):
        batch = images[torch.randint(len(images), (128,))]
        mean, log_variance = encoder(batch).chunk(2, dim=1)
        logits = decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        optimizer.zero_grad()
        (nn.functional.binary_cross_entropy_with_logits(logits, batch, reduction="sum") + divergence / 4).backward()
        optimizer.step()
    codes = encoder(images[torch.randperm(len(images))])[:, :latents].detach()
    # Frozen, so that the peer computes no gradients of weights.
    return decoder.append(nn.Sigmoid()).requires_grad_(False), codes
