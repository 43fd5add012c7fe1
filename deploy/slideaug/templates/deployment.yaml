{{- $secure := and .Values.tls.secret (or .Values.tokenSecret .Values.tls.clientCertificates) }}
{{- if not (or $secure .Values.insecure) }}
{{- fail "set tls.secret with tokenSecret or tls.clientCertificates, or else insecure" }}
{{- end }}
{{- $volumes := dict }}
{{- with .Values.models }}{{ $_ := set $volumes "models" . }}{{ end }}
{{- with .Values.data }}{{ $_ := set $volumes "data" . }}{{ end }}
{{- with .Values.tls.secret }}{{ $_ := set $volumes "tls" (dict "secret" (dict "secretName" .)) }}{{ end }}
{{- with .Values.tokenSecret }}{{ $_ := set $volumes "token" (dict "secret" (dict "secretName" .)) }}{{ end }}
apiVersion: apps/v1
kind: Deployment
{{ include "slideaug.metadata" . }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # maxUnavailable is 1 because a new pod may need the GPU of an old pod.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "slideaug.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "slideaug.selector" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # With service links, a Service named slideaug-token would set SLIDEAUG_* environment variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.graceSeconds 10 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: slideaug
          image: {{ required "set image" .Values.image | quote }}
          args:
            - serve
            - --listen=0.0.0.0:50051
            - --health=0.0.0.0:50052
            - --metrics=0.0.0.0:9464
            - {{ ternary "--insecure" "--public-monitoring" .Values.insecure }}
            - --grace={{ .Values.graceSeconds }}
            {{- $devices := list }}
            {{- range until (int .Values.gpus) }}{{ $devices = append $devices (printf "cuda:%d" .) }}{{ end }}
            - --device={{ join "," $devices | default "cpu" }}
            {{- if .Values.models }}
            - --models=/models
            {{- end }}
            {{- if .Values.data }}
            - --data-root=/data
            {{- end }}
            {{- if .Values.tls.secret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- if .Values.tls.clientCertificates }}
            - --tls-client-ca=/tls/ca.crt
            {{- end }}
            {{- if .Values.tokenSecret }}
            - --token-file=/token/token
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson .Values.env }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # Allows 10 minutes to load and warm up the models.
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
          {{- $gpus := ternary (dict "limits" (dict "nvidia.com/gpu" .Values.gpus)) dict (gt (int .Values.gpus) 0) }}
          resources: {{ merge (deepCopy .Values.resources) $gpus | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/slideaug}
            # LibTorch extracts a .pt2 encoder here.
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $_ := $volumes }}
            - {name: {{ $name }}, mountPath: /{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- range $name, $source := $volumes }}
        - {{ merge (dict "name" $name) $source | toJson }}
        {{- end }}
