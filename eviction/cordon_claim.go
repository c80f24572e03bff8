package eviction

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

const maxOwnerBytes = 1024

// cordonClaim identifies one holder of a cordon. The node is uncordoned when the last claim is removed.
type cordonClaim struct {
	owner string
	// runID is set only for defaultOwner, which pipelines without a name share.
	runID string
}

func newCordonClaim(owner string, s upgrade.State) cordonClaim {
	switch {
	case owner != "":
		return cordonClaim{owner: owner}
	case s.Pipeline != "":
		return cordonClaim{owner: s.Pipeline}
	}
	return cordonClaim{owner: defaultOwner, runID: s.RunID}
}

func (c cordonClaim) validate() error {
	if len(c.owner) > maxOwnerBytes {
		return upgrade.BadInput("Drain.Owner, or the pipeline name that is its default, must be at most %d bytes, got %d",
			maxOwnerBytes, len(c.owner))
	}
	return nil
}

// String is stored as the message of the drain conditions. An owner's string is a prefix of each of its runs'.
func (c cordonClaim) String() string {
	if c.runID == "" {
		return fmt.Sprintf("drain by owner %q", c.owner)
	}
	return fmt.Sprintf("drain by owner %q, run %s", c.owner, c.runID)
}

// isRecorded reports whether the node's annotations contain the claim.
func (c cordonClaim) isRecorded(node *corev1.Node) bool {
	return CordonedBy(node, c.owner) && (c.runID == "" || c.hasEntry(node))
}

// isProtected reports whether the node is cordoned, and no other owner's or run's [Uncordon] can uncordon it.
func (c cordonClaim) isProtected(node *corev1.Node) bool {
	return c.isRecorded(node) || node.Spec.Unschedulable && len(listCordonOwners(node)) == 0
}

// formatEntry returns the claim's entry in runsAnnotation.
func (c cordonClaim) formatEntry() string {
	process := syncutil.CurrentProcess()
	return fmt.Sprintf("%s@%s/%d/%s", c.runID, process.PIDScope, process.PID, process.ID)
}

func (c cordonClaim) isOwnEntry(entry string) bool {
	return c.runID != "" && strings.HasPrefix(entry, c.runID+"@")
}

func (c cordonClaim) hasEntry(node *corev1.Node) bool {
	return slices.ContainsFunc(splitAnnotation(node, runsAnnotation), c.isOwnEntry)
}

// listOtherRuns returns the entries of the other runs that hold the cordon as defaultOwner and may still be active.
func (c cordonClaim) listOtherRuns(node *corev1.Node) []string {
	if !CordonedBy(node, defaultOwner) {
		return nil
	}
	return slices.DeleteFunc(splitAnnotation(node, runsAnnotation), func(entry string) bool {
		return c.isOwnEntry(entry) || parseEntryProcess(entry).HasExited()
	})
}

// parseEntryProcess returns the process of an entry in runsAnnotation.
// For a malformed entry it returns one that never counts as exited.
func parseEntryProcess(entry string) syncutil.Process {
	_, process, _ := strings.Cut(entry, "@")
	fields := strings.Split(process, "/")
	if len(fields) != 3 {
		return syncutil.Process{}
	}
	pid, _ := strconv.Atoi(fields[1])
	return syncutil.Process{PIDScope: fields[0], PID: pid, ID: fields[2]}
}

// escapeOwner returns owner as it appears in [CordonAnnotation].
func escapeOwner(owner string) string {
	return strings.NewReplacer("%", "%25", ",", "%2C").Replace(strings.ToValidUTF8(owner, "?"))
}

func splitAnnotation(node *corev1.Node, key string) []string {
	return strings.FieldsFunc(node.Annotations[key], func(r rune) bool { return r == ',' })
}

// joinAnnotation returns an annotation's value for a merge patch, in which nil deletes the annotation.
func joinAnnotation(entries []string) any {
	if len(entries) == 0 {
		return nil
	}
	return strings.Join(entries, ",")
}
