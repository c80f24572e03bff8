package diagnose

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/quorate-go/quorate/upgrade"
)

// failedRead is an API read that returned an error.
type failedRead struct {
	resource string
	// severity is Unknown if the read could have revealed a critical problem, and otherwise Warning.
	severity upgrade.Severity
	err      error
}

// reportFailedReads returns one fault for each distinct error among the failed reads.
func (o Observation) reportFailedReads() []fault {
	const forbidden = "forbidden"
	readsByError := map[string][]failedRead{}
	for _, read := range o.failedReads {
		errorText := summarizeError(read.err)
		if apierrors.IsForbidden(read.err) {
			errorText = forbidden
		}
		readsByError[errorText] = append(readsByError[errorText], read)
	}
	var faults []fault
	for _, errorText := range slices.Sorted(maps.Keys(readsByError)) {
		severity := upgrade.Warning
		var resources []string
		for _, read := range readsByError[errorText] {
			if resources = append(resources, read.resource); read.severity == upgrade.Unknown {
				severity = read.severity
			}
		}
		f := newFault(LayerAPIServer, "", upgrade.Finding{
			Severity: severity, Reason: ReasonNotChecked, Subject: o.endpointSubject(),
			Message: fmt.Sprintf("could not read %s: %s", strings.Join(resources, ", "), errorText),
		})
		// A starting apiserver forbids every request until its RBAC caches have synced,
		// so Forbidden is permanent only if the server is ready.
		if errorText == forbidden && len(o.endpoint.failedChecks) == 0 {
			f.Class, f.Hint = upgrade.Invalid, "grant the permissions listed in docs/diagnose.md"
		} else {
			f = f.asSymptom(scopeObserver)
			f.Hint = "check the datastore; on a large cluster, increase the timeout"
		}
		faults = append(faults, f)
	}
	return faults
}

// reportSkippedLayers returns a note for each part of the cluster for which [Cluster] has no client.
func (o Observation) reportSkippedLayers() []fault {
	var faults []fault
	addNote := func(layer Layer, subject, message, hint string) {
		faults = append(faults, newFault(layer, "", upgrade.Finding{
			Severity: upgrade.Info, Reason: ReasonNotChecked, Subject: subject, Message: message, Hint: hint,
		}))
	}
	if o.endpoint == nil {
		addNote(LayerAPIServer, "the API", "apiservers, nodes and pods were not checked", "pass a kubeconfig")
	}
	if !slices.ContainsFunc(o.machines, (*machineState).mayBeClusterMachine) {
		addNote(LayerKubelet, "machines", "no node's images, runtime, kubelet or files were checked",
			"run this check as root on a control-plane machine")
	}
	if o.etcd == nil && o.sqlFindings == nil {
		addNote(LayerDatastore, "the datastore", "its health was not checked",
			"run this check on a control-plane machine, or pass the datastore's endpoint")
	}
	return faults
}
