// Package rotationstate reads which credentials of a cluster are in rotation. Package rotate writes that state. The
// records on the nodes are authoritative, and the Nodes' annotations repeat them for callers without access to a machine.
package rotationstate

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// Hint is the remedy for an operation that a rotation prevents.
const Hint = "complete or revert the rotation first; see docs/rotation.md"

// RecordPath returns the path of a credential's record.
func RecordPath(credential string) string { return path.Join(Directory, credential+recordSuffix) }

// ListOnHost returns the sorted names of the credentials that have a record on h. It reads no record.
func ListOnHost(ctx context.Context, h host.Host) (credentials []string, err error) {
	files, err := h.ReadDir(ctx, Directory)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, file := range files {
		if name, ok := strings.CutSuffix(file.Name, recordSuffix); ok && !strings.HasPrefix(name, ".") {
			credentials = append(credentials, name)
		}
	}
	return credentials, err
}

// ListOnNode returns the state of each credential for which node has an annotation.
func ListOnNode(node *corev1.Node) map[string]State {
	states := map[string]State{}
	for key, value := range node.Annotations {
		if credential, ok := strings.CutPrefix(key, AnnotationPrefix); ok {
			states[credential] = State(value)
		}
	}
	return states
}

// NewError returns the error that rejects an operation because credentials are in rotation, or nil if there are none.
func NewError(credentials []string) error {
	if len(credentials) == 0 {
		return nil
	}
	names := slices.Compact(slices.Sorted(slices.Values(credentials)))
	return upgrade.Invalidf(upgrade.ReasonRotationInProgress, "a rotation of %s is in progress", strings.Join(names, ", ")).WithHint(Hint)
}
