"""qshield in a Kubernetes cluster: the guide on a real node, and a large cluster."""
