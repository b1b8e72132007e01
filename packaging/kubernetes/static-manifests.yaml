# What the controller needs in the source cluster to spread static manifests.
apiVersion: v1
kind: ServiceAccount
metadata: {name: gardenadm-controller, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gardenadm-static-manifests, namespace: kube-system}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gardenadm-static-manifests], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gardenadm-static-manifests, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gardenadm-static-manifests}
subjects: [{kind: ServiceAccount, name: gardenadm-controller, namespace: kube-system}]
---
apiVersion: v1
kind: Namespace
metadata: {name: garden}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gardenadm-static-manifests, namespace: garden}
rules:
- {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
- {apiGroups: [""], resources: [namespaces], resourceNames: [garden], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gardenadm-static-manifests, namespace: garden}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gardenadm-static-manifests}
subjects: [{kind: ServiceAccount, name: gardenadm-controller, namespace: kube-system}]
