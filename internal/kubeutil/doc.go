// Package kubeutil holds the Node and Pod predicates and the apiserver requests that several packages share.
package kubeutil
