package nodepod

import "github.com/quorate-go/quorate/upgrade"

// The strings in this file are stored in journals or in the cluster, and must not change. See docs/formats.md.

// stepRun is the name of [Run]. The verbs are Run.Title and Run.Node.
const stepRun = "%s on %s"

// Action IDs. In a [Sequence], "NODE: " precedes those of each Run.
const (
	actionCreate        = "create pod"
	actionDeleteEnded   = "delete ended pod"
	actionDeleteDone    = "delete succeeded pod"
	actionDeletePending = "delete pending pod"
	actionRecordNodes   = "record nodes"
)

// nodesKey is the memo key for the nodes of a [Sequence], which are separated by spaces.
const nodesKey = "nodes"

const (
	// podNamePrefix precedes the node's name. A node has one such pod at a time.
	podNamePrefix = "quorate-"
	// ownerAnnotation holds the run's ID and the step's name, separated by a slash.
	ownerAnnotation = "quorate.io/step"
	containerName   = "recipe"
	// nodeVariable is the container's environment variable with the node's name.
	nodeVariable = "NODE"
)

// result is the container's termination message.
type result struct {
	HasSucceeded bool             `json:"succeeded"`
	Failure      *upgrade.Finding `json:"failure,omitempty"`
}
