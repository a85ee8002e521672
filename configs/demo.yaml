# A folder of recordings, one of them broken. From the checkout: shardwork run configs/demo.yaml
task: transcribe
input: demo/clips
output: out/demo
backend: {type: torch, model: openai/whisper-tiny}
