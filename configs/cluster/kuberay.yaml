apiVersion: v1
kind: ConfigMap
metadata:
  name: shardwork-calls-v1-65fd9d58
data:
  job.yaml: |
    task: transcribe
    input:
      uri: s3://calls/2026/
    output: s3://results/calls-v1/
    backend:
      type: torch
      model: openai/whisper-small
    resources:
      workers:
      - 2
      - 64
      gpus_per_worker: 1
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardwork-calls-v1-65fd9d58
  labels:
    team: speech
spec:
  entrypoint: python -m shardwork run /etc/shardwork/job.yaml
  backoffLimit: 10
  preRunningDeadlineSeconds: 1800
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  submitterPodTemplate:
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        karpenter.sh/do-not-disrupt: 'true'
    spec:
      serviceAccountName: shardwork
      containers:
      - name: ray-job-submitter
        image: registry.example.com/shardwork:ray-2.61.0
        resources:
          requests:
            cpu: 500m
            memory: 1Gi
          limits:
            cpu: 500m
            memory: 1Gi
      restartPolicy: Never
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/capacityType
                operator: NotIn
                values:
                - SPOT
              - key: karpenter.sh/capacity-type
                operator: NotIn
                values:
                - spot
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: '0'
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
            karpenter.sh/do-not-disrupt: 'true'
        spec:
          serviceAccountName: shardwork
          containers:
          - name: ray-head
            image: registry.example.com/shardwork:ray-2.61.0
            resources:
              requests:
                cpu: '3'
                memory: 12Gi
              limits:
                cpu: '3'
                memory: 12Gi
            volumeMounts:
            - name: job
              mountPath: /etc/shardwork
              readOnly: true
          volumes:
          - name: job
            configMap:
              name: shardwork-calls-v1-65fd9d58
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                - matchExpressions:
                  - key: eks.amazonaws.com/capacityType
                    operator: NotIn
                    values:
                    - SPOT
                  - key: karpenter.sh/capacity-type
                    operator: NotIn
                    values:
                    - spot
    workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams:
        num-cpus: '8'
      template:
        spec:
          serviceAccountName: shardwork
          containers:
          - name: ray-worker
            image: registry.example.com/shardwork:ray-2.61.0
            resources:
              requests:
                cpu: '7'
                memory: 24Gi
              limits:
                cpu: '7'
                memory: 24Gi
          tolerations:
          - key: eks.amazonaws.com/capacityType
            operator: Exists
            effect: NoSchedule
          - key: karpenter.sh/capacity-type
            operator: Exists
            effect: NoSchedule
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                - matchExpressions:
                  - key: eks.amazonaws.com/capacityType
                    operator: In
                    values:
                    - SPOT
                - matchExpressions:
                  - key: karpenter.sh/capacity-type
                    operator: In
                    values:
                    - spot
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 64
      rayStartParams:
        num-cpus: '8'
      template:
        spec:
          serviceAccountName: shardwork
          containers:
          - name: ray-worker
            image: registry.example.com/shardwork:ray-2.61.0
            resources:
              requests:
                cpu: '6'
                memory: 24Gi
                nvidia.com/gpu: '1'
              limits:
                cpu: '6'
                memory: 24Gi
                nvidia.com/gpu: '1'
          tolerations:
          - key: eks.amazonaws.com/capacityType
            operator: Exists
            effect: NoSchedule
          - key: karpenter.sh/capacity-type
            operator: Exists
            effect: NoSchedule
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                - matchExpressions:
                  - key: eks.amazonaws.com/capacityType
                    operator: In
                    values:
                    - SPOT
                  - key: node.kubernetes.io/instance-type
                    operator: In
                    values:
                    - g6.2xlarge
                - matchExpressions:
                  - key: karpenter.sh/capacity-type
                    operator: In
                    values:
                    - spot
                  - key: node.kubernetes.io/instance-type
                    operator: In
                    values:
                    - g6.2xlarge
