{{- if (.Values.grafanaDashboard).enabled }}
{{- $name := printf "%s-dashboard" (include "baton.name" .) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labelsWith" (list . .Values.grafanaDashboard.labels) | nindent 4 }}
data:
  # The sidecar writes the files of all namespaces into one folder.
  {{ .Release.Namespace }}-{{ $name }}.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
