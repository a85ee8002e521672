# Records to a Vertex AI endpoint, 16 instances a request:
# VERTEX_ENDPOINT=projects/my-project/locations/us-central1/endpoints/123 shardwork run ...
task: predict
input: {uri: demo/manifest.jsonl, id: audio}
output: out/vertex
backend:
  type: vertex
  endpoint: ${VERTEX_ENDPOINT}
  request: {body: "{content: text}", batch_size: 16}
  rate: auto
