apiVersion: v2
name: baton
description: Disaggregated prefill/decode serving for GGUF models, on a KubeRay RayCluster
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
annotations:
  # The Ray in the image. KubeRay chooses its probes and allows token authentication by this.
  rayVersion: 2.61.0
