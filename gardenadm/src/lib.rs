//! Makes bootstrap tokens and joins machines to a Kubernetes cluster.
