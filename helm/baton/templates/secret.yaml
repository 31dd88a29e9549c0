{{- if not .Values.keys.existingSecret }}
{{- $name := include "baton.keysSecret" . }}
{{- $installed := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
data:
  {{- range $key := list "api-keys" "admin-key" }}
  {{ $key }}: {{ get $installed $key | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
