"""Public models, each from one command on raw inputs, against float64 autograd of its transformers source.

Set STRETCHMAP_TEST_PRETRAINED=1 to download and run them. With -s, each prints its figures, for docs/performance.md.
"""

import json
import os
import re
import subprocess
import time
from contextlib import suppress

import matplotlib.cbook
import numpy as np
import psutil
import pytest
import soundfile
import torch
import transformers
from PIL import Image

from tests import harness
from tests.core.maps.truth import largest_singular_value

pytestmark = [
    pytest.mark.pretrained,
    pytest.mark.skipif(os.environ.get("STRETCHMAP_TEST_PRETRAINED") != "1", reason="set STRETCHMAP_TEST_PRETRAINED=1"),
    pytest.mark.timeout(3600),
]

SENTENCES = ["The film was not bad at all.", "The capital of France is"]
MOST_BYTES = 4e9
ONE_THREAD = {"STRETCHMAP_THREADS": "1"}


def watched(process, log):
    """The most memory that the command's processes held together, and their processor seconds.

    Those come twice: in all, and from the first report of progress on.
    """
    command, peak, used, before = psutil.Process(process.pid), 0, {}, 0
    while process.poll() is None:
        held = 0
        with suppress(psutil.Error):
            for each in [command, *command.children(recursive=True)]:
                held += each.memory_info().rss
                used[each.pid] = sum(each.cpu_times()[:2])
        peak = max(peak, held)
        if not re.search(r"^\d+ of \d+ \w+ done", log.read_text(), re.MULTILINE):
            before = sum(used.values())
        time.sleep(0.2)
    return peak, sum(used.values()), sum(used.values()) - before


def audited(model, data, expected, *flags, tolerance=2e-3):
    """Run the command, compare each point's s₁ with `expected()`, and return the result."""
    answer, log, artifacts = (data.with_name(name) for name in ("answer.json", "log", "artifacts"))
    line = harness.stretchmap("audit", f"hf://{model}", str(data), *flags, "--json", "--artifacts", str(artifacts))
    with answer.open("wb") as output, log.open("wb") as errors:
        process = subprocess.Popen(line, stdout=output, stderr=errors, env=harness.environment(ONE_THREAD))
    with harness.stopped(process):
        peak, processor_seconds, took = watched(process, log)
    assert process.returncode == 0, log.read_text()
    with np.load(artifacts / "samples.npz") as samples:
        found = samples["singular_values"][:, 0]
    truth, said = np.array(expected()), re.search(r"^0 of \d+ \w+ done, about (.+) left", log.read_text(), re.MULTILINE)
    print(
        f"\n{model}: s₁ {found}, off by {np.abs(found / truth - 1).max():.1e}, {peak / 1e9:.1f} GB, "
        f"{processor_seconds:.0f} s of CPU, said {said and said[1]}, took {took:.0f} s"
    )
    result = json.loads(answer.read_text())["result"]
    assert found == pytest.approx(truth, rel=tolerance)
    assert {check["status"] for check in result["checks"].values()} == {"passed"}
    assert peak < MOST_BYTES
    assert said or took < 60
    return result


def source(head, name):
    model = getattr(transformers, head).from_pretrained(name, dtype=torch.float64, use_kernels=False)
    return model.eval().requires_grad_(False)


def audited_on_text(model, name, head, served, tmp_path, *flags, tolerance=2e-3):
    """`served` takes the outputs of the transformers model `name`, and gives the one that is served."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = tokenizer(SENTENCES)["input_ids"]

    def expected():
        own = source(head, name)
        points = [own.get_input_embeddings()(torch.tensor(ids)) for ids in rows]
        return [largest_singular_value(lambda x: served(own(inputs_embeds=x)), point) for point in points]

    (tmp_path / "sentences.txt").write_text("\n".join(SENTENCES))
    result = audited(model, tmp_path / "sentences.txt", expected, *flags, tolerance=tolerance)
    named = {each["index"]: [token.strip() for token in each["tokens"]] for each in result["token_directions"]}
    assert named == {index: [tokenizer.decode([each]).strip() for each in ids] for index, ids in enumerate(rows)}
    return result


@pytest.mark.parametrize(
    ("file", "tolerance"), [("", 2e-3), ("/onnx/model_quantized.onnx", 0.15)], ids=["float", "int8"]
)
def test_a_sentence_embedder(file, tolerance, tmp_path):
    def embedding(outputs):
        return torch.nn.functional.normalize(outputs.last_hidden_state.mean(1))

    # This copy of the model lacks the files that say how it is pooled.
    model, name = f"Xenova/all-MiniLM-L6-v2{file}", "sentence-transformers/all-MiniLM-L6-v2"
    flags = "--pool", "mean", "--normalize"
    result = audited_on_text(model, name, "AutoModel", embedding, tmp_path, *flags, tolerance=tolerance)
    assert (result["map"]["output_dim"], result["map"]["depth"]) == (384, 24)


def test_a_text_classifier(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    result = audited_on_text(name, name, "AutoModelForSequenceClassification", lambda y: y.logits, tmp_path)
    assert (result["map"]["output_dim"], result["map"]["depth"]) == (2, 26)


def test_the_next_tokens_logits(tmp_path):
    name = "distilbert/distilgpt2"
    result = audited_on_text(name, name, "AutoModelForCausalLM", lambda y: y.logits[:, -1], tmp_path)
    assert (result["map"]["output_dim"], result["map"]["depth"]) == (50257, 25)


@pytest.mark.parametrize(
    ("name", "processor", "depth"),
    [("microsoft/resnet-50", "ConvNext", 50), ("google/vit-base-patch16-224", "ViT", 50)],
    ids=["resnet", "vit"],
)
def test_an_image_classifier(name, processor, depth, tmp_path):
    with matplotlib.cbook.get_sample_data("grace_hopper.jpg") as file:
        (photo := tmp_path / "photo.jpg").write_bytes(file.read())

    def expected():
        own = source("AutoModelForImageClassification", name)
        prepare = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(name)
        with Image.open(photo) as image:
            pixels = prepare(image, return_tensors="pt")["pixel_values"][0]
        return [largest_singular_value(lambda x: own(x).logits, pixels)]

    result = audited(name, photo, expected)
    assert (result["map"]["output_dim"], result["map"]["depth"]) == (1000, depth)


def test_a_speech_recogniser(tmp_path):
    name, rate, clip = "facebook/wav2vec2-base-960h", 16000, tmp_path / "vowel.wav"
    # Half a second of "ah": the harmonics of a voice under three formants, and a little noise.
    times, harmonics = np.arange(rate // 2) / rate, 125 * np.arange(1, 30)
    loudness = sum(np.exp(-(((harmonics - formant) / 150) ** 2)) for formant in (700, 1200, 2600))
    voice = np.sin(2 * np.pi * np.outer(times, harmonics)) @ loudness * np.hanning(len(times))
    soundfile.write(clip, 0.1 * voice + 0.002 * np.random.default_rng(0).normal(size=len(times)), rate)

    def expected():
        own, prepare = source("AutoModelForCTC", name), transformers.AutoFeatureExtractor.from_pretrained(name)
        samples = prepare(soundfile.read(clip)[0], sampling_rate=rate, return_tensors="pt")["input_values"][0]
        return [largest_singular_value(lambda x: own(x).logits, samples)]

    result = audited(name, clip, expected)
    assert (result["map"]["input_dim"], result["map"]["output_dim"]) == (8000, 24 * 32)
