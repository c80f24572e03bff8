package rotate

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/rotationstate"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// stateOrder lists the states by precedence, for nodes whose records differ after a crash.
var stateOrder = []rotationstate.State{"", rotationstate.Starting, rotationstate.Started, rotationstate.Reverting, rotationstate.Completing}

// readRecord returns the zero record if h has none.
func readRecord(ctx context.Context, h host.Host, credential Credential) (record rotationstate.Record, err error) {
	recordPath := rotationstate.RecordPath(string(credential))
	content, err := host.ReadFile(ctx, h, recordPath, pki.MaxFileSize)
	if errors.Is(err, fs.ErrNotExist) {
		return record, nil
	} else if err != nil {
		return record, err
	}
	if json.Unmarshal(content, &record) != nil || slices.Index(stateOrder, record.State) <= 0 { // The parser could quote a key.
		return rotationstate.Record{}, upgrade.BadInput("the file is not a valid rotation record").On(recordPath).
			WithHint("copy the file from another control-plane node")
	}
	return record, nil
}

// loadRecord returns the credential's record with the latest state on any control-plane node, or the zero record.
// Every control-plane node must be reachable.
func (r Rotation) loadRecord(ctx context.Context, credential Credential) (latest rotationstate.Record, err error) {
	records := make([]rotationstate.Record, len(r.ControlPlanes))
	err = forEachMachine(r.ControlPlanes, func(m kubeadm.Machine) (err error) {
		index := slices.IndexFunc(r.ControlPlanes, func(other kubeadm.Machine) bool { return other.Name == m.Name })
		records[index], err = readRecord(ctx, m.Host, credential)
		return err
	})
	if err != nil {
		return latest, err
	}
	for i, record := range records {
		if record.State != "" && latest.State != "" && !maps.Equal(record.Data, latest.Data) {
			return latest, upgrade.BadInput("the record on %s belongs to another rotation than those of the nodes before it",
				r.ControlPlanes[i].Name).On(rotationstate.RecordPath(string(credential))).
				WithHint("remove the record that is left from an earlier rotation")
		}
		if slices.Index(stateOrder, record.State) > slices.Index(stateOrder, latest.State) {
			latest = record
		}
	}
	return latest, nil
}

// selectRunningState returns the state that a credential has while phase runs.
func selectRunningState(phase Phase) rotationstate.State {
	return map[Phase]rotationstate.State{
		Start: rotationstate.Starting, Complete: rotationstate.Completing, Revert: rotationstate.Reverting,
	}[phase]
}

// newBeginStep returns the step that creates the records, or advances them to r.Phase.
func (r Rotation) newBeginStep() upgrade.Step {
	return newConvergeStep(beginStepName, func(ctx context.Context) ([]change, error) {
		if err := r.checkTransitions(ctx); err != nil { // Another run may have ended between the preflight and the lock.
			return nil, err
		}
		return r.listStateChanges(ctx, selectRunningState(r.Phase))
	})
}

// newEndStep returns the step that marks the records as started or, after the other phases, deletes them.
func (r Rotation) newEndStep() upgrade.Step {
	return newConvergeStep(endStepName, func(ctx context.Context) ([]change, error) {
		if r.Phase == Start {
			return r.listStateChanges(ctx, rotationstate.Started)
		}
		return r.listStateChanges(ctx, "")
	})
}

// listStateChanges returns the changes that give each credential the state, or delete its record if state is empty.
// An annotation is written after the records and deleted before them, so that it never exists without one.
func (r Rotation) listStateChanges(ctx context.Context, state rotationstate.State) (changes []change, err error) {
	for _, credential := range r.Credentials {
		record, err := r.loadRecord(ctx, credential)
		if err != nil {
			return nil, err
		}
		if record.State == "" && state == rotationstate.Starting {
			p := findProcedure(credential)
			if record.Data, err = p.generate(ctx, r.restrictTo(p), credential); err != nil {
				return nil, err
			}
		}
		record.State = state
		files, filesErr := collectChanges(r.ControlPlanes, func(m kubeadm.Machine) ([]change, error) {
			return listRecordChanges(ctx, m.Host, credential, record)
		})
		annotations, err := r.listAnnotationChanges(ctx, credential, record.State)
		if err := errors.Join(filesErr, err); err != nil {
			return nil, err
		}
		if state == "" {
			changes = slices.Concat(changes, annotations, files)
		} else {
			changes = slices.Concat(changes, files, annotations)
		}
	}
	return changes, nil
}

func listRecordChanges(ctx context.Context, h host.Host, credential Credential, desired rotationstate.Record) ([]change, error) {
	current, err := readRecord(ctx, h, credential)
	if err != nil || current.State == desired.State {
		return nil, err
	}
	recordPath := rotationstate.RecordPath(string(credential))
	return []change{{recordPath, func(ctx context.Context) error {
		if desired.State == "" {
			return h.RemoveAll(ctx, recordPath)
		}
		content, err := json.Marshal(desired)
		if err == nil {
			err = h.MkdirAll(ctx, rotationstate.Directory)
		}
		if err != nil {
			return err
		}
		return h.WriteFile(ctx, recordPath, bytes.NewReader(content), host.WriteOptions{})
	}}}, nil
}

func (r Rotation) listAnnotationChanges(ctx context.Context, credential Credential, state rotationstate.State) (changes []change, err error) {
	client, err := r.Connect(ctx)
	if err != nil {
		return nil, err
	}
	var value any // A null value deletes the annotation.
	if state != "" {
		value = state
	}
	patch, err := json.Marshal(map[string]any{
		"metadata": map[string]any{"annotations": map[string]any{rotationstate.AnnotationPrefix + string(credential): value}},
	})
	if err != nil {
		return nil, err
	}
	for _, m := range r.ControlPlanes {
		object, err := kubeutil.GetNode(ctx, client, m.Name)
		if err != nil {
			return nil, err
		}
		if object != nil && rotationstate.ListOnNode(object)[string(credential)] != state {
			changes = append(changes, change{"Node " + m.Name, func(ctx context.Context) error {
				_, err := client.CoreV1().Nodes().Patch(ctx, m.Name, types.MergePatchType, patch, metav1.PatchOptions{})
				return err
			}})
		}
	}
	return changes, nil
}

// skipOnceBegun returns check, except that it is done if an earlier run has recorded r.Phase for all credentials.
func (r Rotation) skipOnceBegun(check upgrade.Step) upgrade.Step {
	return upgrade.Wrap(check, func(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
		for _, credential := range r.Credentials {
			if record, err := r.loadRecord(ctx, credential); err != nil {
				return upgrade.Decision{}, err
			} else if record.State != selectRunningState(r.Phase) {
				return call(ctx, s)
			}
		}
		return upgrade.Done("not needed: an earlier run has begun this phase"), nil
	})
}
