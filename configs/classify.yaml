# The sentiment of each ticket. The demo's tickets are made up, and model-labelled.
task: classify
input: {uri: demo/tickets.jsonl, id: ticket.id, text: ticket.body, keep: [sentiment]}
output: out/sentiment
backend: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, top_k: 2}
