# A corpus through SageMaker Batch Transform:
# MODEL=asr CORPUS=s3://calls/2026 STAGING=s3://calls/staging shardwork run ...
task: transcribe
input: ${CORPUS}
output: out/sagemaker-batch
backend:
  type: sagemaker-batch
  model: ${MODEL}
  instance_type: ml.g5.xlarge
  staging: ${STAGING}
clean: [spaces]
