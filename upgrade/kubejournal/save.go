package kubejournal

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"unicode/utf8"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/internal/journallog"
)

// A revision is "DIGEST" or "DIGEST OWNERUID RESOURCEVERSION SEGMENTSVERSION".
//
// Only DIGEST, which covers the record, decides whether a save conflicts. The resourceVersion would not do, because it
// also changes when another controller adds a label. The other fields let Save use one conditional patch without a
// read. They are present only if nothing but the tail needs to be written.

func (j ConfigMap) formatRevision(stored *corev1.ConfigMap) string {
	index, err := j.parseIndex(stored)
	if err != nil || stored.BinaryData != nil || len(stored.OwnerReferences) == 0 || j.needsFinalizer(stored) {
		return computeDigest(stored)
	}
	return strings.Join([]string{computeDigest(stored), string(j.Owner.UID), stored.ResourceVersion, index.Version}, " ")
}

// parseRevision returns an empty resourceVersion if a save of j cannot use a patch.
func (j ConfigMap) parseRevision(revision string) (digest, resourceVersion, segmentsVersion string) {
	fields := strings.Split(revision, " ")
	if len(fields) != 4 || fields[1] != string(j.Owner.UID) {
		return fields[0], "", ""
	}
	return fields[0], fields[2], fields[3]
}

func computeDigest(stored *corev1.ConfigMap) string {
	tail, _ := getTail(stored)
	return journallog.ComputeDigest([]byte(stored.Data[indexKey]), tail)
}

// Save implements [upgrade.Journal].
func (j ConfigMap) Save(ctx context.Context, data []byte, revision string) (string, error) {
	if err := j.validate(); err != nil {
		return "", err
	}
	digest, resourceVersion, segmentsVersion := j.parseRevision(revision)
	if tail, ok := findTail(data, segmentsVersion); ok && resourceVersion != "" && utf8.Valid(tail) {
		saved, err := j.patchTail(ctx, tail, resourceVersion)
		if err == nil {
			return j.formatRevision(saved), nil
		}
		if !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
			return "", j.classifyRequestError(err)
		}
	}
	// A conflict may be due to a change of metadata only. Each attempt compares the record itself.
	var saved *corev1.ConfigMap
	err := retry.OnError(retry.DefaultRetry, isWriteConflict, func() (err error) {
		saved, err = j.compareAndSwap(ctx, data, digest)
		return err
	})
	if err != nil {
		return "", err
	}
	return j.formatRevision(saved), nil
}

func isWriteConflict(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err)
}

// patchTail replaces the tail if the ConfigMap still has resourceVersion.
func (j ConfigMap) patchTail(ctx context.Context, tail []byte, resourceVersion string) (*corev1.ConfigMap, error) {
	patch, err := json.Marshal(map[string]map[string]string{
		"metadata": {"resourceVersion": resourceVersion},
		"data":     {recordKey: string(tail)},
	})
	if err != nil {
		return nil, err
	}
	return j.configMaps().Patch(ctx, j.Name, types.MergePatchType, patch, metav1.PatchOptions{})
}

// compareAndSwap replaces the record with data if it has expectedDigest. An empty expectedDigest creates the journal.
func (j ConfigMap) compareAndSwap(ctx context.Context, data []byte, expectedDigest string) (*corev1.ConfigMap, error) {
	stored, err := j.fetchConfigMap(ctx)
	if err != nil {
		return nil, err
	}
	digest, isNew := "", stored == nil
	if isNew {
		stored = &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: j.Name, Labels: map[string]string{journalLabel: "true"}},
		}
	} else {
		digest = computeDigest(stored)
	}
	if digest != expectedDigest {
		return nil, j.errorf(upgrade.Blocked, upgrade.ReasonJournalBusy, "another runner has changed the journal").
			WithHint("wait for the other runner to finish")
	}
	previous, err := j.parseIndex(stored)
	if err != nil {
		return nil, err
	}
	index, tail, createdNumbers, err := j.splitRecord(ctx, previous, data)
	if err != nil {
		return nil, j.classifyRequestError(err)
	}
	j.setContent(stored, index, tail)
	if isNew {
		stored, err = j.configMaps().Create(ctx, stored, metav1.CreateOptions{})
	} else {
		stored, err = j.configMaps().Update(ctx, stored, metav1.UpdateOptions{})
	}
	switch {
	case isWriteConflict(err):
		j.deleteUnlistedSegments(ctx, createdNumbers)
	case err == nil && index.Version != previous.Version:
		j.deleteSegments(ctx, slices.Concat(previous.Obsolete, index.Obsolete))
	}
	return stored, j.classifyRequestError(err)
}

// splitRecord returns the index and the tail that represent data, and the numbers of the segments that it has created.
func (j ConfigMap) splitRecord(
	ctx context.Context, previous segmentIndex, data []byte,
) (index segmentIndex, tail []byte, createdNumbers []int, err error) {
	if tail, ok := findTail(data, previous.Version); ok {
		return previous, tail, nil, nil
	}
	if len(data) > maxInlineSize {
		if index, createdNumbers, err = j.writeSegments(ctx, previous, data); err == nil {
			return index, nil, createdNumbers, nil
		}
		j.deleteSegments(ctx, createdNumbers)
		// A quota or a terminating namespace forbids new objects. The run must still be able to end, so store the record
		// inline if it fits.
		if !apierrors.IsForbidden(err) || len(data) > maxSegmentSize {
			return index, nil, nil, err
		}
	}
	return segmentIndex{NextNumber: previous.NextNumber, Obsolete: listNumbers(previous.Segments)}, data, nil, nil
}

// setContent writes index and tail to stored, and adds the owner reference and the finalizer if they are missing.
func (j ConfigMap) setContent(stored *corev1.ConfigMap, index segmentIndex, tail []byte) {
	stored.Data, stored.BinaryData = map[string]string{recordKey: string(tail)}, nil
	if !utf8.Valid(tail) {
		stored.Data, stored.BinaryData = map[string]string{}, map[string][]byte{recordKey: tail}
	}
	if index.NextNumber > 0 {
		text, _ := json.Marshal(index) // It holds only strings and integers.
		stored.Data[indexKey] = string(text)
	}
	if len(stored.OwnerReferences) == 0 { // The ConfigMap is new, or was restored from a backup.
		stored.OwnerReferences = []metav1.OwnerReference{j.Owner}
	}
	if j.needsFinalizer(stored) {
		stored.Finalizers = append(stored.Finalizers, j.Finalizer)
	}
}
