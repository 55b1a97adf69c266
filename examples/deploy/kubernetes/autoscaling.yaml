# Scales each stage on its queue, with either set-up. It needs prometheus.yaml and prometheus-adapter.yaml from ../metrics.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: model-predictor-1
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: model-predictor-1}
  minReplicas: 1 # With no worker for a stage, no server is ready.
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: pipeline_queue_depth
          selector:
            matchLabels: {app: model, stage: predictor_1}
        target: {type: AverageValue, averageValue: "64"} # Waiting inputs for each pod: about two batches.
  behavior:
    scaleDown: # Slowly, because enough workers keep the queue empty too.
      stabilizationWindowSeconds: 300
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: model-predictor-2
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: model-predictor-2}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: pipeline_queue_depth
          selector:
            matchLabels: {app: model, stage: predictor_2}
        target: {type: AverageValue, averageValue: "64"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 300
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
