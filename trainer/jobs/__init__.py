"""Running on a cluster: Kubernetes manifests, Slurm scripts, and the supervisor inside a pod."""
