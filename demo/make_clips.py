"""Speaks the demo's sentences into demo/clips, in a mix of formats, and a call into demo/stereo.

The voice is Piper's en_US-ljspeech-medium, trained on the public-domain LJ Speech recordings.
The clips are committed, so this is needed only to change them:

    pip install piper-tts huggingface-hub av soundfile && python demo/make_clips.py
"""

import io
import json
import wave
from pathlib import Path

import av
import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from piper import PiperVoice

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
CODECS = {
    ".flac": ("flac", 16000),
    ".m4a": ("aac", 22050),
    ".mp3": ("libmp3lame", 22050),
    ".opus": ("libopus", 48000),
    ".wav": ("pcm_mulaw", 8000),
}
SENTENCES = {
    "calls/delivery.wav": "My package was left at the wrong door again.",
    "calls/password.wav": "I would like to change the password on my account.",
    "calls/refund.mp3": "Could you tell me when the money will be returned?",
    "calls/thanks.mp3": "Thank you for calling, and have a pleasant evening.",
    "meetings/budget.m4a": "We need to agree on the budget before the end of the month.",
    "meetings/hiring.m4a": "Two new engineers will join the team in the spring.",
    "meetings/launch.flac": "The launch has moved to next week.",
    "notes/garden.opus": "Remember to water the tomatoes before it gets too hot.",
    "notes/library.opus": "The library closes early on Friday, so return the books tomorrow.",
    "notes/shopping.opus": "We are out of coffee, bread and olive oil.",
    "notes/train.mp3": "The morning train was late because of the snow.",
    "notes/weather.opus": "Expect light rain in the afternoon and a cold wind from the north.",
}
CALL = (
    "Thank you for calling. How can I help you?",
    "Hello, my name is Maria Lopez, and my package is late.",
    "I am sorry to hear that. What is the number of your order?",
    "The number is four, seven, two, nine, five.",
    "Thank you. It will arrive tomorrow morning.",
)
"""The agent and the customer take turns."""
CROSSTALK = 0.05


def write_call(voice: PiperVoice, path: Path) -> None:
    rate, turns = voice.config.sample_rate, []
    for number, text in enumerate(CALL):
        spoken = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)])
        gains = (CROSSTALK, 1) if number % 2 else (1, CROSSTALK)
        turns.append(0.7 * np.outer(np.pad(spoken, (0, rate // 2)), gains))
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.concatenate(turns), rate)


def write_clip(voice: PiperVoice, sentence: str, path: Path) -> None:
    spoken = io.BytesIO()
    with wave.open(spoken, "wb") as file:
        voice.synthesize_wav(sentence, file)
    spoken.seek(0)
    codec, rate = CODECS[path.suffix]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(spoken) as source, av.open(str(path), "w") as target:
        stream = target.add_stream(codec, rate, layout="mono", bit_rate=32000)
        for frame in [*source.decode(audio=0), None]:
            target.mux(stream.encode(frame))


def main() -> None:
    folder = Path(__file__).parent
    config = hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    voice = PiperVoice.load(hf_hub_download("rhasspy/piper-voices", VOICE), config)
    for name, sentence in SENTENCES.items():
        write_clip(voice, sentence, folder / "clips" / name)
    write_call(voice, folder / "stereo/order.ogg")
    (folder / "clips/calls/broken.mp3").write_text("<html>404 Not Found</html>\n")
    rows = (
        json.dumps({"audio": f"clips/{name}", "text": text}) for name, text in SENTENCES.items()
    )
    (folder / "manifest.jsonl").write_text("\n".join(rows) + "\n")


if __name__ == "__main__":
    main()
