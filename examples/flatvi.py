"""Train a digits VAE with and without the flattening loss, and audit both through a running service.

    stretchmap serve &
    python examples/flatvi.py flatvi

Writes each decoder and its reports into the folder, and prints a table: mean ± standard deviation over three seeds.
"""

import argparse
import statistics
from pathlib import Path

import torch
from torch import Tensor, nn
from train_digits import LATENTS, split, train_vae

from stretchmap import Client
from stretchmap_core.training.loss import flattening_loss

SEEDS = (0, 1, 2)
METRIC = {"type": "bernoulli"}
PAIRS = 32


def train(images: Tensor, weight: float, seed: int) -> tuple[nn.Module, nn.Module]:
    def penalty(decoder: nn.Module, z: Tensor) -> Tensor:
        return weight * flattening_loss(decoder, z.detach(), METRIC, logits=True, relative=True)

    return train_vae(images, seed, penalty if weight else None)


@torch.no_grad()
def audit(client: Client, encoder: nn.Module, decoder: nn.Module, images: Tensor, folder: Path) -> dict[str, float]:
    latents = encoder(images)[:, :LATENTS]
    folder.mkdir(parents=True, exist_ok=True)
    torch.export.save(torch.export.export(decoder, (latents[:1],)), path := folder / "decoder.pt2")
    geometry = client.audit(path, latents.numpy(), metric=METRIC)
    request = {"model": client.upload_model(path).id, "points": {"dataset": client.upload_dataset(latents.numpy()).id}}
    paths = client.wait(client.submit({"kind": "geodesic", "pair_count": PAIRS, "metric": METRIC, **request}).id)
    if paths.error:
        raise paths.error.as_error()
    client.download_artifacts(geometry.id, folder / "geometry")
    client.download_artifacts(paths.id, folder / "geodesic")
    summary = paths.result.summary
    return {
        "relative loss": geometry.result.flatness.relative_loss,
        "speed CV of straight lines": summary.linear_speed_cv.mean,
        "length ratio": summary.length_ratio.mean,
        "rank correlation": summary.rank_correlation,
        "reconstruction error": (decoder(latents) - images).square().mean().item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the decoders and their reports")
    parser.add_argument("--server", default="http://127.0.0.1:8000", help="the service's address")
    parser.add_argument("--weights", type=float, nargs="+", default=[0, 1, 10], help="of the flattening loss")
    arguments = parser.parse_args()
    # Networks this small train fastest on one thread.
    torch.set_num_threads(1)
    images, held_out = map(torch.from_numpy, split()[:2])

    with Client(arguments.server) as client:
        if not client.is_ready():
            parser.error(f"no service answers at {arguments.server}: start one with `stretchmap serve`")
        for weight in arguments.weights:
            runs = [
                audit(
                    client, *train(images, weight, seed), held_out, arguments.folder / f"weight-{weight:g}-seed-{seed}"
                )
                for seed in SEEDS
            ]
            if weight == arguments.weights[0]:
                print("| weight |", " | ".join(runs[0]), "|\n" + "| --- " * (len(runs[0]) + 1) + "|")
            columns = zip(*(run.values() for run in runs), strict=True)
            cells = [f"{statistics.mean(each):.4f} ± {statistics.stdev(each):.4f}" for each in columns]
            print(f"| {weight:g} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
