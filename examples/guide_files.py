"""Trains the small models that the tutorial and the guides use, on handwritten digits.

    python examples/guide_files.py FOLDER

README.md, beside this script, lists the files. It takes about ten seconds.
"""

import argparse
import copy
import logging
import os
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from train_digits import split, train, train_vae


def export(network: nn.Module, path: Path, names: tuple[str, str] = ("pixels", "logits")) -> None:
    ports = {"input_names": names[:1], "output_names": names[1:], "dynamic_axes": {names[0]: {0: "batch"}}}
    # The older exporter is many times quicker.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(network, (torch.zeros(1, network[0].in_features),), path, dynamo=False, **ports)


def save_table(path: Path, prefix: str, values: torch.Tensor, labels: torch.Tensor) -> None:
    header = ",".join([*(f"{prefix}{at}" for at in range(values.shape[1])), "label"])
    np.savetxt(path, np.column_stack([values, labels]), "%.7g", ",", header=header, comments="")


@torch.no_grad()
def damaged(network: nn.Module, images: torch.Tensor) -> nn.Module:
    """Nearly as accurate, but with large weights on the pixels that are blank in all of `images`."""
    other = copy.deepcopy(network)
    other[0].weight[:, images.max(0).values == 0] *= 40
    return other


def quantize(source: Path, target: Path) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import quantize_dynamic

    # It advises a step that only large models gain from.
    logging.disable(logging.WARNING)
    quantize_dynamic(source, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the files")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    # Networks this small train fastest on one thread.
    torch.set_num_threads(1)
    images, held_out, labels, held_out_labels = map(torch.from_numpy, split())
    save_table(folder / "digits.csv", "pixel", held_out, held_out_labels)

    def keep(epoch: int, network: nn.Module) -> None:
        if epoch in (0, 2, 10):
            export(network, folder / f"epoch{epoch:02}.onnx")

    export(network := train(images, labels, on_epoch=keep), folder / "model.onnx")
    export(train(images, labels, seed=1), folder / "retrained.onnx")
    export(damaged(network, images), folder / "damaged.onnx")
    quantize(folder / "model.onnx", folder / "model.int8.onnx")

    encoder, decoder = train_vae(images)
    export(decoder, folder / "decoder.onnx", ("z", "pixels"))
    save_table(folder / "latents.csv", "z", encoder(held_out)[:, :2].detach(), held_out_labels)


if __name__ == "__main__":
    main()
