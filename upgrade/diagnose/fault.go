package diagnose

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net"
	"net/url"
	"slices"
	"time"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/upgrade"
)

// scope orders the faults of one layer. Within a layer, a fault can only be caused by one of a narrower scope.
type scope int

const (
	// scopeMembership is a node's etcd membership, without which its etcd process exits.
	scopeMembership scope = iota - 1
	// scopeProcess, the default, is a process or file on one machine.
	scopeProcess
	// scopeInstance is one member, apiserver or node, as its clients see it.
	scopeInstance
	// scopeCluster is all instances together, such as the quorum or the load balancer.
	scopeCluster
	// scopeObserver is a read that this package could not make.
	scopeObserver
)

// fault is a finding with the data from which [sortByCause] infers causes and symptoms.
type fault struct {
	Finding
	scope scope
	// mayBeSymptom means that another fault can fully explain this one.
	mayBeSymptom bool
	// A critical fault explains the symptoms that are in affectedLayers or have one of symptomReasons.
	affectedLayers []Layer
	symptomReasons []upgrade.Reason
}

// newFault returns a fault that is neither a cause nor a symptom. node is empty if the fault concerns no single node.
func newFault(layer Layer, node string, f upgrade.Finding) fault {
	f.Message = redact.String(f.Message)
	return fault{Finding: Finding{Finding: f, Layer: layer, Node: node}}
}

func newFaults(layer Layer, node string, findings ...upgrade.Finding) []fault {
	faults := make([]fault, len(findings))
	for i, f := range findings {
		faults[i] = newFault(layer, node, f)
	}
	return faults
}

func (f fault) asSymptom(s scope) fault {
	f.mayBeSymptom, f.scope = true, s
	return f
}

func (f fault) withAffectedLayers(layers ...Layer) fault {
	f.affectedLayers = layers
	return f
}

func (f fault) withSymptomReasons(reasons ...upgrade.Reason) fault {
	f.symptomReasons = reasons
	return f
}

func (f fault) withMaxSeverity(limit upgrade.Severity) fault {
	if f.Severity.AtLeast(limit) {
		f.Severity = limit
	}
	return f
}

// limitSeverity applies withMaxSeverity to each of faults, in place.
func limitSeverity(faults []fault, limit upgrade.Severity) []fault {
	for i := range faults {
		faults[i] = faults[i].withMaxSeverity(limit)
	}
	return faults
}

// listAffectedLayers returns the layers that fail when a component of the given layer fails, including that layer.
func listAffectedLayers(layer Layer) []Layer {
	switch layer {
	case LayerControllers, LayerNodes:
		return []Layer{layer, LayerPods}
	case LayerAPIServer:
		return []Layer{layer, LayerControllers, LayerNodes, LayerPods}
	case LayerDatastore:
		return append(listAffectedLayers(LayerAPIServer), layer)
	}
	return nil
}

func (f fault) canCause(symptom fault) bool {
	return f.Severity == upgrade.Critical &&
		(slices.Contains(f.affectedLayers, symptom.Layer) || slices.Contains(f.symptomReasons, symptom.Reason)) &&
		(f.Layer != symptom.Layer || f.scope < symptom.scope) &&
		(f.Node == symptom.Node || f.Node == "" || symptom.Node == "")
}

// sortByCause removes duplicates, links each symptom to its root cause, and returns
// the findings in the order of [Report.Findings]. It modifies faults.
func sortByCause(faults []fault) []Finding {
	slices.SortStableFunc(faults, func(a, b fault) int {
		return cmp.Or(slices.Index(layerOrder, a.Layer)-slices.Index(layerOrder, b.Layer), cmp.Compare(a.scope, b.scope),
			cmp.Compare(a.Subject, b.Subject), cmp.Compare(a.Reason, b.Reason), cmp.Compare(a.Message, b.Message))
	})
	faults = slices.CompactFunc(faults, func(a, b fault) bool { return a.Finding == b.Finding })
	linkDirectCauses(faults)
	findings := make([]Finding, len(faults))
	for i := range faults {
		// Follow the chain of causes to its root. A chain is acyclic, so it has fewer than len(faults) links.
		f := &faults[i]
		for range faults {
			if f.CausedBy == 0 || faults[f.CausedBy-1].CausedBy == 0 {
				break
			}
			f.CausedBy = faults[f.CausedBy-1].CausedBy
		}
		findings[i] = f.Finding
	}
	return sortBySection(findings)
}

// linkDirectCauses sets the CausedBy of each symptom to the 1-based index of the first fault
// that can cause it. A cause on the symptom's node takes precedence over a cluster-wide one.
func linkDirectCauses(faults []fault) {
	var causes []int
	causesByNode := map[string][]int{}
	for i, f := range faults {
		if len(f.affectedLayers)+len(f.symptomReasons) > 0 {
			causes, causesByNode[f.Node] = append(causes, i), append(causesByNode[f.Node], i)
		}
	}
	for i, symptom := range faults {
		if !symptom.mayBeSymptom || symptom.Severity == upgrade.Info {
			continue
		}
		candidates := causes
		if symptom.Node != "" {
			candidates = slices.Concat(causesByNode[symptom.Node], causesByNode[""])
		}
		if index := slices.IndexFunc(candidates, func(c int) bool { return faults[c].canCause(symptom) }); index >= 0 {
			faults[i].CausedBy = candidates[index] + 1
		}
	}
}

// summarizeError returns the text of err without ports, paths and other parts that vary between attempts.
func summarizeError(err error) string {
	if timeoutErr, ok := errors.AsType[timeoutError](err); ok && timeoutErr.Timeout() || errors.Is(err, context.DeadlineExceeded) {
		return "request timed out"
	}
	if opErr, ok := errors.AsType[*net.OpError](err); ok {
		return opErr.Err.Error()
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err.Error()
	}
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		return urlErr.Err.Error()
	}
	return err.Error()
}

type timeoutError interface {
	error
	Timeout() bool
}

func formatTime(t time.Time) string { return t.UTC().Format("2006-01-02 15:04 UTC") }
