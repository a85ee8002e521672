"""The peer: Whisper on Ray Data, as a careful user writes it by hand.

One single-threaded actor per core, the processor and `generate`, batches of 16. Actors read their
own files, which on few cores is faster than a read stage. It validates and commits nothing.
"""

import sys
from pathlib import Path
from typing import Any

import ray

BATCH = 16


class Transcriber:
    def __init__(self, model: str) -> None:
        import torch
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        torch.set_num_threads(1)
        self.processor = WhisperProcessor.from_pretrained(model)
        self.model = WhisperForConditionalGeneration.from_pretrained(model).eval()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        import soundfile
        import torch

        clips = [soundfile.read(path, dtype="float32")[0] for path in batch["path"]]
        features = self.processor(clips, sampling_rate=16000, return_tensors="pt").input_features
        with torch.inference_mode():
            tokens = self.model.generate(features, language="en", task="transcribe")
        texts = self.processor.batch_decode(tokens, skip_special_tokens=True)
        return {"id": batch["id"], "text": [text.strip() for text in texts]}


def main(corpus: str, output: str, model: str) -> None:
    ray.init(include_dashboard=False)
    files = sorted(Path(corpus).rglob("*.flac"))
    rows = [{"id": str(file.relative_to(corpus)), "path": str(file)} for file in files]
    ray.data.from_items(rows, override_num_blocks=max(len(rows) // BATCH, 1)).map_batches(
        Transcriber,
        fn_constructor_args=(model,),
        batch_size=BATCH,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=int(ray.cluster_resources()["CPU"])),
    ).write_parquet(output, ray_remote_args={"num_cpus": 0})


if __name__ == "__main__":
    main(*sys.argv[1:])
