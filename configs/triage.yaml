# Each ticket to a chat model, for typed columns within a quota and a budget:
# URL=https://api.openai.com/v1 MODEL=... API_KEY=... shardwork run configs/triage.yaml
# The demo's tickets are made up, and model-labelled.
task: generate
input: {uri: demo/tickets.jsonl, id: ticket.id, keep: [category]}
output: out/triage
backend:
  type: openai
  url: ${URL}
  model: ${MODEL}
  api_key: ${API_KEY}
  system: You sort support tickets. Answer in JSON, with a category and an urgency from 1 to 3.
  prompt: "Subject: {{ ticket.subject }}\n\n{{ ticket.body }}"
  schema: {category: [billing, bug, request], urgency: int64}
  max_tokens: 200
  request: {params: {temperature: 0}}
  rate: {requests_per_minute: 600, tokens_per_minute: 80000}
  price: {input_per_million: 0.15, output_per_million: 0.60}
limits: {max_cost: 5}
