# Stereo calls, each side under its own name, and redacted before anything is stored.
task: transcribe
input: demo/stereo
output: out/redacted
backend:
  model: openai/whisper-tiny
  channels: split
  channel_names: [agent, customer]
steps: ["demo.redact:row"]
