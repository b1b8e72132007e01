# For `gardenadm controller --config`. Leave a job's section out to switch it off.
version: 1

# Set it to false in a Gardener cluster, which has an approver of its own.
approveCertificates: true

staticManifests:
  targets:
  # With no kubeconfig, a target is the source's own cluster.
  - name: local
  - name: production
    kubeconfig: production.kubeconfig
    labels:
      environment: production

# All but projectID are the defaults.
instanceLabels:
  projectID: my-project
  labels:
    app: app
    cloud.google.com/gke-nodepool: nodepool
    owner: owner
    service: service
    team: team
    worker.gardener.cloud/pool: nodepool
  gateLabels:
  - cloud.google.com/gke-nodepool
  - worker.gardener.cloud/pool
