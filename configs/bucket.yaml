# From bucket to bucket: CORPUS=s3://calls/2026 RESULTS=s3://results/calls-v1 shardwork run ...
task: transcribe
input: ${CORPUS}
output: ${RESULTS}
backend: {type: torch, model: openai/whisper-small}
limits: {max_failure_rate: 0.1}
