package nodepod

import "github.com/quorate-go/quorate/upgrade"

// The reasons of this package.
const (
	// ReasonNodePodActive means that the node's pod has not ended yet. If that persists, read the pod's events and log.
	ReasonNodePodActive upgrade.Reason = "NodePodActive"
	// ReasonNodePodFailed means that the pod could not be created or run, or its program reported no result.
	// Read the pod's events and log, and check that the program calls nodepod.Serve.
	ReasonNodePodFailed upgrade.Reason = "NodePodFailed"
)
