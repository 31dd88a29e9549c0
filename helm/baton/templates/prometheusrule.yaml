{{- if (.Values.prometheusRule).enabled }}
{{- if not .Values.serviceMonitor.enabled }}
{{- fail "prometheusRule needs serviceMonitor.enabled: its rules select the labels that the monitor gives." }}
{{- end }}
{{- $release := printf "namespace=%q, job=%q" .Release.Namespace (include "baton.name" .) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "baton.name" . }}
  labels: {{- include "baton.labelsWith" (list . .Values.prometheusRule.labels) | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "job!=\"\"" $release | fromYaml | toYaml | nindent 2 }}
{{- end }}
