# What the controller needs to copy Node labels to instances.
apiVersion: v1
kind: ServiceAccount
metadata: {name: gardenadm-controller, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gardenadm-instance-labels, namespace: kube-system}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gardenadm-instance-labels], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gardenadm-instance-labels, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gardenadm-instance-labels}
subjects: [{kind: ServiceAccount, name: gardenadm-controller, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gardenadm-instance-labels}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gardenadm-instance-labels}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gardenadm-instance-labels}
subjects: [{kind: ServiceAccount, name: gardenadm-controller, namespace: kube-system}]
