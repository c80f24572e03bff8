package rotationstate

// The strings in this file are stored on nodes and in the cluster, and must not change.

const (
	// Directory holds one record for each credential in rotation, on every control-plane node.
	Directory = "/etc/kubernetes/rotation"
	// recordSuffix follows the credential's name in the name of its record.
	recordSuffix = ".json"
	// AnnotationPrefix precedes the credential's name in an annotation of each control-plane Node. The value is a [State].
	AnnotationPrefix = "rotation.quorate.io/"
)

// State is the progress of one credential's rotation. It is empty if there is no rotation.
type State string

// The states.
const (
	Starting   State = "starting"
	Started    State = "started"
	Completing State = "completing"
	Reverting  State = "reverting"
)

// Record is the content of a file in [Directory].
type Record struct {
	State State `json:"state"`
	// Data can hold private keys, so it must not reach a journal, an event or an error.
	Data map[string]string `json:"data"`
}
