# The extension's permissions in the management cluster. It can list and watch nothing, and cannot change a Machine.
apiVersion: v1
kind: ServiceAccount
metadata: {name: capi-extension, namespace: quorate-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: quorate-capi-extension}
rules:
  - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [get]}
  # Only CLUSTER-kubeconfig is read. If the clusters are known, add their Secrets as resourceNames.
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  # The journal of each update, and its Lease.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, create, update, patch, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
# Repeat this binding in each namespace that has Machines.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: quorate-capi-extension, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: quorate-capi-extension}
subjects: [{kind: ServiceAccount, name: capi-extension, namespace: quorate-system}]
