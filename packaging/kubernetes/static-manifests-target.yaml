# What the controller needs in a target of static manifests. Narrow the first two rules to the kinds that you spread.
apiVersion: v1
kind: ServiceAccount
metadata: {name: gardenadm-controller, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gardenadm-static-manifests-target}
rules:
# It lists to learn what a Namespace or a definition would take with it, and what an autoscaler scales.
- {apiGroups: ["*"], resources: ["*"], verbs: [get, list, create, patch, delete]}
- {apiGroups: [rbac.authorization.k8s.io], resources: [roles, clusterroles], verbs: [bind, escalate]}
# The inventory.
- {apiGroups: [""], resources: [configmaps], resourceNames: [static-manifests-gardenadm], verbs: [get, update]}
- {apiGroups: [""], resources: [configmaps], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gardenadm-static-manifests-target}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gardenadm-static-manifests-target}
subjects: [{kind: ServiceAccount, name: gardenadm-controller, namespace: kube-system}]
