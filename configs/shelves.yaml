# Large photos of many small objects, in tiles: CORPUS=shelves/ shardwork run ...
task: detect
input: ${CORPUS}
output: out/shelves
backend: {type: torch, model: facebook/detr-resnet-50, threshold: 0.7, tile: 1000}
