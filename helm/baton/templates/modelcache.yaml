{{- with .Values.modelCache.claim }}
{{- if $.Values.modelCache.volume }}
{{- fail "Set modelCache.claim or modelCache.volume, not both." }}
{{- end }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "baton.name" $ }}-models
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec: {{- toYaml (merge (deepCopy .) (dict "accessModes" (list "ReadWriteMany"))) | nindent 2 }}
{{- end }}
