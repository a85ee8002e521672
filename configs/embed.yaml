# A vector for each ticket's text. Without `text`, it would read a folder of images.
task: embed
input: {uri: demo/tickets.jsonl, id: ticket.id, text: ticket.body}
output: out/vectors
backend: {model: sentence-transformers/all-MiniLM-L6-v2}
