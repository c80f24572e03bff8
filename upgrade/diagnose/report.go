package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// Layer is a part of a cluster. Higher layers depend on lower ones.
type Layer string

// The layers, lowest first. LayerUpgrade holds the problems that affect only a future upgrade.
const (
	LayerArtifacts    Layer = "artifacts"
	LayerRuntime      Layer = "runtime"
	LayerKubelet      Layer = "kubelet"
	LayerDatastore    Layer = "datastore"
	LayerAPIServer    Layer = "apiserver"
	LayerCertificates Layer = "certificates"
	LayerControllers  Layer = "controllers"
	LayerNodes        Layer = "nodes"
	LayerPods         Layer = "pods"
	LayerUpgrade      Layer = "upgrade"
)

var layerOrder = []Layer{
	LayerArtifacts, LayerRuntime, LayerKubelet, LayerDatastore, LayerAPIServer,
	LayerCertificates, LayerControllers, LayerNodes, LayerPods, LayerUpgrade,
}

// Finding is an [upgrade.Finding] with its layer, node and probable cause.
type Finding struct {
	upgrade.Finding
	Layer Layer `json:"layer"`
	// Node is empty if the finding does not concern a single node.
	Node string `json:"node,omitempty"`
	// CausedBy is the 1-based index in [Report.Findings] of the probable root cause.
	// It is 0 if this finding is itself a root cause.
	CausedBy int `json:"causedBy,omitempty"`
}

// Report is the result of evaluating an [Observation].
type Report struct {
	// Findings lists the critical root causes, lowest layer first, then their symptoms,
	// and then the findings of severity Unknown, Warning and Info.
	Findings  []Finding    `json:"findings"`
	Inventory skew.Cluster `json:"inventory"`
}

// Plain returns the findings in order, without their layers and causes.
func (r Report) Plain() upgrade.Findings {
	findings := make(upgrade.Findings, len(r.Findings))
	for i, f := range r.Findings {
		findings[i] = f.Finding
	}
	return findings
}

// With returns a copy of r that also has the findings of another check, such as a recipe's, in [LayerUpgrade].
func (r Report) With(findings upgrade.Findings) Report {
	merged := slices.Clone(r.Findings)
	for _, f := range findings {
		merged = append(merged, Finding{Finding: f, Layer: LayerUpgrade})
	}
	r.Findings = sortBySection(merged)
	return r
}

// String formats the report for an operator. It shows hints only for root causes.
func (r Report) String() string {
	const continuationIndent = "\n                  "
	var out strings.Builder
	if r.Plain().Healthy() {
		out.WriteString("No check failed.\n\n")
	}
	for i, f := range r.Findings {
		if i == 0 || f.section() != r.Findings[i-1].section() {
			fmt.Fprintf(&out, "%s:\n", sectionHeadings[f.section()])
		}
		text := fmt.Sprintf("%s: %s [%s]", f.Subject, f.Message, f.Reason)
		if f.CausedBy > 0 {
			text += fmt.Sprintf(" (caused by %d)", f.CausedBy)
		} else if f.Hint != "" {
			text += "\nhint: " + f.Hint
		}
		fmt.Fprintf(&out, "%3d. %-12s %s\n", i+1, f.Layer, strings.ReplaceAll(text, "\n", continuationIndent))
		if i == len(r.Findings)-1 || f.section() != r.Findings[i+1].section() {
			out.WriteString("\n")
		}
	}
	if len(r.Inventory) > 0 {
		out.WriteString("Versions:\n     " + strings.ReplaceAll(r.Inventory.String(), "\n", "\n     "))
	}
	return redact.String(strings.TrimRight(out.String(), "\n"))
}

// section is a part of a report. The values are in display order.
type section int

const (
	sectionRootCauses section = iota
	sectionSymptoms
	sectionUnknown
	sectionWarnings
	sectionNotes
)

var sectionHeadings = [...]string{"Failures, lowest layer first", "Probable symptoms", "Not checked", "Warnings", "Notes"}

func (f Finding) section() section {
	switch {
	case f.CausedBy != 0:
		return sectionSymptoms
	case f.Severity == upgrade.Unknown:
		return sectionUnknown
	case f.Severity == upgrade.Warning:
		return sectionWarnings
	case f.Severity == upgrade.Info:
		return sectionNotes
	}
	return sectionRootCauses
}

// sortBySection returns findings stably sorted by section, with each CausedBy translated to the new order.
func sortBySection(findings []Finding) []Finding {
	oldIndexes := make([]int, len(findings))
	for i := range oldIndexes {
		oldIndexes[i] = i
	}
	slices.SortStableFunc(oldIndexes, func(a, b int) int { return cmp.Compare(findings[a].section(), findings[b].section()) })
	// newNumbers maps one 1-based index to another. It has no entry for 0, "no cause", which therefore stays 0.
	newNumbers := make(map[int]int, len(findings))
	for i, oldIndex := range oldIndexes {
		newNumbers[oldIndex+1] = i + 1
	}
	sorted := make([]Finding, len(findings))
	for i, oldIndex := range oldIndexes {
		sorted[i] = findings[oldIndex]
		sorted[i].CausedBy = newNumbers[sorted[i].CausedBy]
	}
	return sorted
}
