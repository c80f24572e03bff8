# The permissions that failover needs. Bind the ClusterRole with a ClusterRoleBinding,
# and each Role with a RoleBinding. --delete-after also needs "delete" on nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: quorate-failover
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  # For pods that are still Ready on a node that is not Ready.
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # To determine which pods are stateless.
  - {apiGroups: [apps], resources: [replicasets, deployments], verbs: [get]}
  # To verify that a node's old volumes are detached.
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: quorate-failover
  namespace: kube-node-lease
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: quorate-failover
  namespace: default
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
