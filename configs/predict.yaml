# Your own class over JSONL records. The class is in demo/word_count.py.
task: predict
input: {uri: demo/manifest.jsonl, id: audio}
output: out/predict
backend:
  type: python
  class: demo.word_count:WordCount
  options: {field: text}
