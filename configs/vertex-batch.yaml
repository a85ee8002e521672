# A corpus through Vertex AI batch prediction:
# VERTEX_MODEL=projects/my-project/locations/us-central1/models/asr \
#   CORPUS=gs://calls/2026 STAGING=gs://calls/staging shardwork run ...
task: transcribe
input: ${CORPUS}
output: out/vertex-batch
backend:
  type: vertex-batch
  model: ${VERTEX_MODEL}
  machine_type: n1-standard-4
  staging: ${STAGING}
