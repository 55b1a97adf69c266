# Gives each stage the workers that the server wants for it, with either set-up.
# It needs prometheus.yaml and prometheus-adapter.yaml from ../metrics.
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
          name: pipeline_workers_wanted
          selector:
            matchLabels: {app: model, stage: predictor_1}
        target: {type: AverageValue, averageValue: "1"} # The workers in each pod.
  behavior:
    scaleDown: # The server has waited already. This covers its restart, after which it must measure again.
      stabilizationWindowSeconds: 60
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
          name: pipeline_workers_wanted
          selector:
            matchLabels: {app: model, stage: predictor_2}
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 60
