# A manifest that points at recordings. Its reference text is written beside the transcript.
task: transcribe
input:
  uri: demo/manifest.jsonl
  media: audio
  id: audio
  keep: [text]
output: out/manifest
backend: {type: torch, model: openai/whisper-tiny, language: en}
