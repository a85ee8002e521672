"""Shardwork's models and their peers, each loaded behind the same call."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from benchmarks.corpora import Clip
from benchmarks.race import Model
from shardwork.inference.backends.base import BackendContext
from shardwork.inference.backends.torch import TorchSettings
from shardwork.inference.media.audio.recording import RATE, Recording, Track
from shardwork.inference.media.images.picture import DecodedImage, ImageItem
from shardwork.inference.tasks.registry import load_task


def our_speech(*arguments: Any, **options: Any) -> Model:
    """As `our_rows`, with only each row's text."""
    transcribe = our_rows(*arguments, **options)
    return lambda clips: [row["text"] for row in transcribe(clips)]


def our_rows(
    model: str,
    mode: str = "exact",
    detect_speech: bool = False,
    precision: str | None = None,
    **backend: Any,
) -> Model:
    from shardwork.inference.media.audio.vad import SpeechDetector

    settings = TorchSettings.model_validate(
        {"model": model, "mode": mode, **backend}
    ).with_precision(precision)
    loaded = settings.build(BackendContext(load_task("transcribe"))).load(
        None, threads=1, gpu=False
    )

    def recordings(clips: Sequence[Clip]) -> list[Recording]:
        detectors = [SpeechDetector() for _ in clips] if detect_speech else []
        for detector, clip in zip(detectors, clips, strict=False):
            detector.add(clip.samples)
        return [
            Recording(len(clip.samples), clip.language, [Track(clip.samples, None, speech)])
            for clip, speech in zip_longest(clips, SpeechDetector.finish_all(detectors))
        ]

    def transcribe(clips: Sequence[Clip]) -> list[Any]:
        # As the engine does, within a unit.
        order = sorted(range(len(clips)), key=lambda index: len(clips[index].samples))
        answers = loaded(recordings([clips[index] for index in order]))
        return [answers[place] for place in np.argsort(order)]

    return transcribe


def faster_whisper(folder: str, batched: bool = False) -> Model:
    """int8, one beam, and no second tries at a higher temperature."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=1)
    options = {"beam_size": 1, "temperature": 0, "without_timestamps": True}
    if batched:
        model, options = BatchedInferencePipeline(model), {**options, "batch_size": 16}

    def text(clip: Clip) -> str:
        segments, _ = model.transcribe(clip.samples, language=clip.language, **options)
        return "".join(segment.text for segment in segments).strip()

    return lambda clips: list(map(text, clips))


def stock_whisper(name: str) -> Model:
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    torch.set_num_threads(1)
    model = WhisperForConditionalGeneration.from_pretrained(name)
    processor = WhisperProcessor.from_pretrained(name)

    def transcribe(clips: Sequence[Clip]) -> list[str]:
        given = processor([clip.samples for clip in clips], sampling_rate=RATE, return_tensors="pt")
        tokens = model.generate(given.input_features, language="en", task="transcribe")
        return [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]

    return transcribe


def stock_ctc(name: str, batch_size: int) -> Model:
    import torch
    from transformers import AutoModelForCTC, AutoProcessor

    torch.set_num_threads(1)
    model, processor = AutoModelForCTC.from_pretrained(name), AutoProcessor.from_pretrained(name)

    @torch.inference_mode()
    def transcribe(clips: Sequence[Clip]) -> list[str]:
        texts = []
        for start in range(0, len(clips), batch_size):
            audio = [clip.samples for clip in clips[start : start + batch_size]]
            given = processor(audio, sampling_rate=RATE, padding=True, return_tensors="pt")
            texts += processor.batch_decode(model(**given).logits.argmax(-1))
        return texts

    return transcribe


def our_detector(model: str, threshold: float, mode: str = "exact") -> Model:
    settings = TorchSettings.model_validate({"model": model, "threshold": threshold, "mode": mode})
    backend = settings.build(BackendContext(load_task("detect")))
    loaded = backend.load(None, threads=1, gpu=False)
    task: Any = backend.preprocessor(None)

    def detect(photos: Sequence[DecodedImage]) -> list[Any]:
        pictures = [ImageItem(p.width, p.height, list(task.framing(p))) for p in photos]
        return [answer["detections"] for answer in loaded(pictures)]

    return detect


def detection_pipeline(model: str, threshold: float) -> Model:
    """One photo at a time, which on a CPU is its fastest. It gets the same backbone as ours."""
    import torch
    from PIL import Image
    from transformers import pipeline

    from shardwork.inference.models.detection import loading
    from shardwork.inference.models.files import HubFiles

    torch.set_num_threads(1)
    settings, files = TorchSettings(model=model), HubFiles(model, None)
    network = loading.model(settings, files, torch.device("cpu"), torch.float32)
    stock = pipeline(
        "object-detection", network, image_processor=loading.processor(settings, files)
    )
    # It would round the boxes down to whole pixels, too coarse to compare.
    stock._get_bounding_box = torch.Tensor.tolist

    def detect(photo: DecodedImage) -> list[dict[str, Any]]:
        found = stock(Image.fromarray(photo.pixels), threshold=threshold)
        limits = [photo.width, photo.height] * 2
        return [{**one, "box": np.clip(one["box"], 0, limits).tolist()} for one in found]

    return lambda photos: list(map(detect, photos))
