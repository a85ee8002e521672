"""Small outputs with known answers, for the commands that read one."""

import io
import json

from PIL import Image

from tests.support.harness import jsonl, listener_job, put, run, wav


def transcripts(base, references, hypotheses, name="out", ids=None):
    """An output of transcripts by two alternating speakers. A hypothesis `raise ...` fails."""
    records = [
        {"id": ids[n] if ids else f"r{n}", "audio": f"{n}.wav", "text": text, "speaker": n % 2}
        for n, text in enumerate(references)
    ]
    if not (base / "in").exists():
        put(base / "in/m.jsonl", jsonl(records))
        for number in range(len(references)):
            put(base / f"in/{number}.wav", wav((number + 1) / 10))
    input = {"uri": f"{base}/in/m.jsonl", "media": "audio", "id": "id", "keep": ["text", "speaker"]}
    backend = {"class": "tests.support.models:Parrot", "options": {"lines": hypotheses}}
    run(
        listener_job(
            base,
            input=input,
            backend=backend,
            output=f"{base}/{name}",
            resources__unit_rows=3,
            limits__max_failure_rate=1,
        )
    )
    return str(base / name)


def photo(box, rotated=False):
    """A white JPEG with a black box, 300 by 200 when upright."""
    image, file, exif = Image.new("RGB", (300, 200), "white"), io.BytesIO(), Image.Exif()
    image.paste("black", box)
    if rotated:
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    image.save(file, "JPEG", exif=exif, quality=95)
    return file.getvalue()


def detections(base, name="out", **options):
    """An output of detections in eight photos and a broken one, annotated in `truth.json`."""
    boxes = [(20 + 9 * n, 30, 60 + 20 * n, 90) for n in range(9)]
    if not (base / "in").exists():
        for n, box in enumerate(boxes):
            put(
                base / f"in/side={n % 2}/{n + 1:03}.jpg",
                photo(box, rotated=n % 2) if n < 8 else "broken",
            )
        truth = {
            "info": {},
            "images": [{"id": n + 1, "file_name": f"{n + 1:03}.jpg"} for n in range(9)],
            "categories": [{"id": 7, "name": "dark"}],
            "annotations": [
                {"id": n + 1, "image_id": n + 1, "category_id": 7, "iscrowd": 0, "area": 1}
                | {"bbox": [left, top, right - left, bottom - top]}
                for n, (left, top, right, bottom) in enumerate(boxes)
            ],
        }
        put(base / "truth.json", json.dumps(truth))
    backend = {"class": "tests.support.models:Boxer", "options": options}
    run(
        listener_job(
            base,
            task="detect",
            backend=backend,
            output=f"{base}/{name}",
            input__keep=["side"],
            limits__max_failure_rate=1,
        )
    )
    return str(base / name)
