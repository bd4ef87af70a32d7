apiVersion: qshield.internal/v1alpha1
kind: ClusterMeshPolicy
metadata:
  name: default
spec:
  policy: hqc
