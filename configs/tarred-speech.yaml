# Scores a speech corpus in WebDataset shards against its own transcripts.
task: transcribe
input:
  uri: shards/speech-{000..001}.tar
  media: wav
  keep: [txt]
output: out/scored
backend: {model: openai/whisper-tiny, language: en}
steps:
  - {type: wer, reference: txt}
