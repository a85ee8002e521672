# A backfill for a cluster. kuberay.yaml and anyscale.yaml beside it are rendered from it.
task: transcribe
input: s3://calls/2026/
output: s3://results/calls-v1/
backend: {type: torch, model: openai/whisper-small}
resources: {workers: [2, 64]}
