name: shardwork-calls-v1-65fd9d58
entrypoint: 'printf %s ''{"task": "transcribe", "input": {"uri": "s3://calls/2026/"},
  "output": "s3://results/calls-v1/", "backend": {"type": "torch", "model": "openai/whisper-small"},
  "resources": {"workers": [2, 64], "gpus_per_worker": 1}}'' | python -m shardwork
  run -'
image_uri: registry.example.com/shardwork:ray-2.61.0
ray_version: 2.61.0
max_retries: 3
compute_config:
  head_node:
    instance_type: m6i.xlarge
    resources:
      CPU: 0
  worker_nodes:
  - name: cpu
    instance_type: m6i.2xlarge
    min_nodes: 0
    max_nodes: 64
    market_type: PREFER_SPOT
  - name: gpu
    instance_type: g6.2xlarge
    min_nodes: 2
    max_nodes: 64
    market_type: PREFER_SPOT
  advanced_instance_config:
    IamInstanceProfile:
      Name: shardwork
