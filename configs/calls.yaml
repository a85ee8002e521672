# Call recordings, each side apart and with word times: CORPUS=calls/ shardwork run ...
task: transcribe
input: ${CORPUS}
output: out/calls
backend:
  type: torch
  model: openai/whisper-small
  mode: fast
  channels: split
  timestamps: words
  prompt: "Thank you for calling Shardwork. Is this about Parquet, or about KubeRay?"
