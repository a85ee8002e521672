# shardwork render kuberay job.yaml kuberay.yaml --patch patch.yaml
# Groups, containers and other named items are merged by name.
metadata:
  labels: {team: speech}
spec:
  backoffLimit: 10
  rayClusterSpec:
    workerGroupSpecs:
      - groupName: cpu
        maxReplicas: 16
