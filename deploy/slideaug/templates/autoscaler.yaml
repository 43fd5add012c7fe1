{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "slideaug.metadata" . }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "slideaug.name" . }}}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: slideaug_queued_batches}
        target: {type: AverageValue, averageValue: {{ quote .Values.autoscaling.queuedBatches }}}
  # Scaling is slow because trainers discover a new replica only when they reconnect, and send no requests
  # during validation.
  behavior:
    scaleUp:
      policies: [{type: Pods, value: 1, periodSeconds: 360}]
    scaleDown:
      stabilizationWindowSeconds: 900
{{- end }}
