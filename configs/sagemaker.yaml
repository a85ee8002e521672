# Photos to a SageMaker endpoint: ENDPOINT=detr CORPUS=s3://photos/2026 shardwork run ...
task: detect
input: ${CORPUS}
output: out/sagemaker
backend:
  type: sagemaker
  endpoint: ${ENDPOINT}
  # Each photo goes as its own bytes. For a handler that takes {"image": base64, "threshold": 0.5}:
  # request: {encoding: json, field: image, params: {threshold: 0.5}}
  rate: {requests_per_second: 20, max_concurrency: 8}
