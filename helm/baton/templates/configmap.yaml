apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "baton.name" . }}
  labels: {{- include "baton.labels" . | nindent 4 }}
data:
  settings.yaml: |
    {{- include "baton.settings" . | nindent 4 }}
  {{- (.Files.Glob "files/*.py").AsConfig | nindent 2 }}
