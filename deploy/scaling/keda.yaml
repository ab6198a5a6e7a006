# For KEDA. It reads the routers' own /metrics, so it needs no Prometheus. Its operator runs in another namespace:
# replace "default" in the URLs with Baton's.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: baton-prefill
spec:
  scaleTargetRef: {name: baton-prefill}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: {stabilizationWindowSeconds: 30}
        # One at a time, because the others compute its requests again.
        scaleDown:
          stabilizationWindowSeconds: 300
          policies: [{type: Pods, value: 1, periodSeconds: 30}]
  triggers:
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: http://baton.default.svc:8000/metrics
        format: prometheus
        valueLocation: baton:workers_needed{role="prefill"}
        # One pod for each worker that is needed. Less leaves some spare while new ones load.
        targetValue: "1"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: baton-decode
spec:
  scaleTargetRef: {name: baton-decode}
  # So that there is always one to take over.
  minReplicaCount: 2
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: {stabilizationWindowSeconds: 30}
        scaleDown:
          stabilizationWindowSeconds: 300
          policies: [{type: Pods, value: 1, periodSeconds: 30}]
  triggers:
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: http://baton.default.svc:8000/metrics
        format: prometheus
        valueLocation: baton:workers_needed{role="decode"}
        targetValue: "1"
