apiVersion: v2
name: qshield
description: Post-quantum mutual TLS between unchanged pods
version: 0.2.0
appVersion: 0.2.0
# For native sidecars and the sleep hook.
kubeVersion: ">=1.30.0-0"
