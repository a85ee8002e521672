"""The peer: Parakeet in transformers, with word times, as one single-threaded process per core."""

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any


@cache
def load(name: str) -> Callable[..., list[dict[str, Any]]]:
    import torch
    from transformers import AutoProcessor, ParakeetForTDT

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Using the model-agnostic default")
    model, processor = ParakeetForTDT.from_pretrained(name), AutoProcessor.from_pretrained(name)

    @torch.inference_mode()
    def transcribe(clips: Sequence[Any], *, times: bool = False) -> list[dict[str, Any]]:
        output = model.generate(**processor(list(clips), sampling_rate=16000, return_tensors="pt"))
        decode = partial(processor.decode, output.sequences, skip_special_tokens=True)
        texts, tokens = decode(durations=output.durations) if times else (decode(), clips)
        return [
            {"text": text.strip(), "tokens": its_tokens if times else None}
            for text, its_tokens in zip(texts, tokens, strict=True)
        ]

    return transcribe


def _transcribe_files(model: str, files: list[Path]) -> list[dict[str, Any]]:
    import soundfile

    answers = load(model)([soundfile.read(file, dtype="float32")[0] for file in files], times=True)
    return [{"id": file.name, **answer} for file, answer in zip(files, answers, strict=True)]


def main(corpus: str, output: str, model: str, batch: str, processes: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = sorted(Path(corpus).glob("*.flac"), key=lambda file: -file.stat().st_size)
    batches = [files[start : start + int(batch)] for start in range(0, len(files), int(batch))]
    with multiprocessing.get_context("spawn").Pool(int(processes)) as pool:
        answers = pool.map(partial(_transcribe_files, model), batches, chunksize=1)
    Path(output).mkdir()
    rows = [row for some in answers for row in some]
    pq.write_table(pa.Table.from_pylist(rows), Path(output, "rows.parquet"))


if __name__ == "__main__":
    main(*sys.argv[1:])
