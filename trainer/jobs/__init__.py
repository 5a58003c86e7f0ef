"""Running on a cluster: Kubernetes manifests, and the supervisor inside a pod."""
