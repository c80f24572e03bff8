# The example's API, and the minimum permissions that it needs in the management cluster.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: replacements.example.quorate.io
spec:
  group: example.quorate.io
  scope: Namespaced
  names: {kind: Replacement, plural: replacements}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Reason, type: string, jsonPath: ".status.conditions[0].reason"}
        - {name: Message, type: string, jsonPath: ".status.conditions[0].message"}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [cluster, old]
              x-kubernetes-validations:
                - rule: self.cluster == oldSelf.cluster && self.old == oldSelf.old && self.new == oldSelf.new && self.peerURL == oldSelf.peerURL
                  message: only paused and pauseAfterStep may change; create another Replacement
              properties:
                cluster: {type: string, description: The name prefix of the Secrets CLUSTER-kubeconfig and CLUSTER-etcd.}
                old: {type: string, description: The Node name of the machine to remove.}
                new: {type: string, default: "", description: The Node name of the machine to add. Omit it to provision a machine.}
                peerURL: {type: string, default: "", description: The peer URL of the new machine's etcd member. Set it only with new.}
                paused: {type: boolean, description: Suspends reconciliation during a clusterctl move.}
                pauseAfterStep: {type: boolean, description: Pauses the run after its current step until the field is unset.}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: quorate-reconciler
rules:
  - {apiGroups: [example.quorate.io], resources: [replacements], verbs: [list, watch, update, patch]}
  - {apiGroups: [example.quorate.io], resources: [replacements/status], verbs: [patch]}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, create, update, patch, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
