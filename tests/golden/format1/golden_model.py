"""The classes that the stored jobs name. Each notes the rows that it is given in `calls.log`."""

from pathlib import Path

import pyarrow as pa


def note(rows):
    with open("calls.log", "a") as log:
        log.writelines(f"{row}\n" for row in rows)


class Words:
    """Fails on the text `raise` until a file named `fixed` exists."""

    columns = pa.schema([("words", pa.int64())])

    def __call__(self, batch):
        note(record["id"] for record in batch)
        if any(record["text"] == "raise" for record in batch) and not Path("fixed").exists():
            raise ValueError("told to fail")
        return [{"words": len(record["text"].split())} for record in batch]


class Length:
    """The clip `N.wav` lasts N hundredths of a second. `3.wav` fails until `fixed` exists."""

    def __call__(self, batch):
        numbers = [len(samples) // 160 for samples in batch]
        note(f"{number}.wav" for number in numbers)
        if 3 in numbers and not Path("fixed").exists():
            raise ValueError("told to fail")
        segment = {"start": 0, "end": 0.01, "text": "Clip"}
        return [{"text": f"Clip {n}!", "language": "en", "segments": [segment]} for n in numbers]


class Corner:
    """The image `N.png` is N pixels wide."""

    def __call__(self, batch):
        note(f"{pixels.shape[1]}.png" for pixels in batch)
        return [{"detections": [{"label": "a", "score": 0.5, "box": [0, 0, 1, 1]}]} for _ in batch]
