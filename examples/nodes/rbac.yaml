# The permissions that nodes needs. Bind the ClusterRole with a ClusterRoleBinding,
# and the Role with a RoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: quorate-nodes
rules:
  - {apiGroups: [""], resources: [nodes, pods, persistentvolumeclaims], verbs: [list]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: quorate-nodes
  namespace: kube-node-lease
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
