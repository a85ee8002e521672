# Records to any HTTP service, here one that answers [{"label": ..., "score": ...}]:
# URL=https://models.example.com/sentiment API_KEY=... shardwork run ...
task: predict
input: {uri: demo/manifest.jsonl, id: audio}
output: out/http
backend:
  type: http
  url: ${URL}
  headers: {Authorization: "Bearer ${API_KEY}"}
  request: {body: "{inputs: text}"}
  response:
    label: "[0].label"
    score: {path: "[0].score", type: float64}
  rate: {max_concurrency: 16}
