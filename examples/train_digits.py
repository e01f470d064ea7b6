"""Train the bundled example: a 64-48-32-10 tanh network that reads handwritten digits.

    python examples/train_digits.py service/stretchmap/example

Writes digits.onnx, and the held-out images as digits.npy.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

SEED = 0
EPOCHS = 60
# For the VAE.
LATENTS, STEPS, BATCH = 2, 2000, 96


def split() -> list[np.ndarray]:
    """Training images, held-out images, and the labels of each. Pixels are scaled from 0..16 to 0..1."""
    images, labels = load_digits(return_X_y=True)
    return train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.25, stratify=labels, random_state=SEED
    )


def train(
    images: torch.Tensor, labels: torch.Tensor, seed: int = SEED, on_epoch: Callable = lambda *_: None
) -> nn.Module:
    """`on_epoch` is called before each epoch, with its number from 0 and the network."""
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 32), nn.Tanh(), nn.Linear(32, 10))
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3, weight_decay=1e-2)
    for epoch in range(EPOCHS):
        on_epoch(epoch, network)
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
    return network.eval()


def train_vae(images: torch.Tensor, seed: int = SEED, penalty: Callable | None = None) -> tuple[nn.Module, nn.Module]:
    """The encoder gives a mean and a log variance for each latent, and the decoder the pixels.

    `penalty` takes the decoder, still without its sigmoid, and a batch of latents. It is added to the loss.
    """
    torch.manual_seed(seed)
    encoder = nn.Sequential(nn.Linear(64, 96), nn.SiLU(), nn.Linear(96, 2 * LATENTS))
    decoder = nn.Sequential(nn.Linear(LATENTS, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        batch = images[torch.randint(len(images), (BATCH,))]
        mean, log_variance = encoder(batch).chunk(2, dim=1)
        z = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        loss = (nn.functional.binary_cross_entropy_with_logits(decoder(z), batch, reduction="sum") + divergence) / BATCH
        if penalty:
            loss = loss + penalty(decoder, z)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return encoder.eval(), decoder.append(nn.Sigmoid()).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the two files")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    images, held_out, labels, held_out_labels = map(torch.from_numpy, split())
    network = train(images, labels)
    correct = int((network(held_out).argmax(dim=1) == held_out_labels).sum())
    print(f"{correct} of {len(held_out)} held-out images are read correctly ({correct / len(held_out):.1%})")

    program = torch.onnx.export(
        network,
        (held_out[:2],),
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    # The exporter records a stack trace on each node, with the paths of the machine that ran it.
    for node in program.model.graph:
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
    program.save(folder / "digits.onnx", external_data=False)
    np.save(folder / "digits.npy", held_out.numpy())


if __name__ == "__main__":
    main()
