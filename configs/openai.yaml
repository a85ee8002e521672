# Recordings to an OpenAI-style server:
# URL=https://api.openai.com/v1 MODEL=gpt-transcribe API_KEY=... shardwork run ...
task: transcribe
input: demo/clips
output: out/openai
backend:
  type: openai
  url: ${URL}
  model: ${MODEL}
  api_key: ${API_KEY}
  request: {max_seconds: 600} # 30 for `transformers serve`, which drops the rest
  rate: {requests_per_second: 5}
limits: {max_requests: 1000}
