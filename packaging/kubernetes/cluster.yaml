# A token may ask for certificates. Only the controller approves them, as kube-controller-manager would give a token
# the identity of any existing node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "gardenadm:tokens"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-bootstrapper"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:bootstrappers"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "gardenadm:kubelet-renewals"}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient"
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}]
---
# The policies come before the rights that they narrow.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gardener-node-agent}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
    - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
    - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [leases]}
  matchConditions:
  - {name: agent, expression: "'gardener.cloud:node-agents' in request.userInfo.groups"}
  variables:
  - {name: node, expression: "request.userInfo.username.replace('gardener.cloud:node-agent:machine:', '', 1)"}
  - {name: labels, expression: "object.metadata.?labels.orValue({})"}
  - {name: oldLabels, expression: "oldObject.metadata.?labels.orValue({})"}
  - name: ownLabels
    expression: >-
      ['node-role.kubernetes.io/worker', 'topology.kubernetes.io/zone', 'worker.gardener.cloud/kubernetes-version',
      'node.machine.sapcloud.io/update-result']
  validations:
  - message: an agent may change only its own Node, and neither its spec, its owners nor labels that are not the agent's
    reason: Forbidden
    expression: >-
      request.resource.resource != 'nodes' || (object.metadata.name == variables.node && object.spec == oldObject.spec
      && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
      && variables.oldLabels.all(key, key in variables.ownLabels || key in variables.labels)
      && variables.labels.all(key, key in variables.ownLabels
      || (key in variables.oldLabels && variables.oldLabels[key] == variables.labels[key])))
  - message: an agent may delete only the Pods of its own Node
    reason: Forbidden
    expression: request.resource.resource != 'pods' || oldObject.spec.?nodeName.orValue('') == variables.node
  - message: an agent may write only its own heartbeat Lease and its pool's Lease
    reason: Forbidden
    expression: >-
      request.resource.resource != 'leases' || object.metadata.name == 'gardener-node-agent-' + variables.node
      || object.metadata.name.startsWith('node-pool-')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gardener-node-agent}
spec: {policyName: gardener-node-agent, validationActions: [Deny]}
---
# Which pool is an agent's own is written on its Node, so this policy looks at each Node. Heartbeats never get here.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gardener-node-agent-pool}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Node}
  matchConstraints:
    resourceRules:
    - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [leases]}
  matchConditions:
  - name: own-node-and-a-pool
    expression: >-
      'gardener.cloud:node-agents' in request.userInfo.groups && object.metadata.name.startsWith('node-pool-')
      && params != null && request.userInfo.username == 'gardener.cloud:node-agent:machine:' + params.metadata.name
  validations:
  - message: an agent may write only its own pool's Lease
    reason: Forbidden
    expression: >-
      params.metadata.?labels[?'worker.gardener.cloud/gardener-node-agent-secret-name'].orValue('') == object.metadata.name
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gardener-node-agent-pool}
spec:
  policyName: gardener-node-agent-pool
  validationActions: [Deny]
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gardener-node-agent}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch, update]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch, update]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
- {apiGroups: ["", events.k8s.io], resources: [events], verbs: [create, patch]}
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gardener-node-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gardener-node-agent}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gardener.cloud:node-agents"}]
---
# `pool apply` adds a Role for the Secrets of each pool.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gardener-node-agent, namespace: kube-system}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gardener-node-agent, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gardener-node-agent}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "gardener.cloud:node-agents"}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gardenadm-controller, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gardenadm-controller}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [get]}
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [get, list, watch]}
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [patch]}
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [kubernetes.io/kube-apiserver-client, kubernetes.io/kube-apiserver-client-kubelet, kubernetes.io/kubelet-serving]
  verbs: [approve]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gardenadm-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gardenadm-controller}
subjects: [{kind: ServiceAccount, name: gardenadm-controller, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gardenadm-controller, namespace: kube-system}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gardenadm-controller], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gardenadm-controller, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gardenadm-controller}
subjects: [{kind: ServiceAccount, name: gardenadm-controller, namespace: kube-system}]
