// Package kubejournal supports a controller that drives a pipeline with Tick. [ConfigMap] stores the journal in the
// management cluster, and [Condition] converts the run's status to a condition.
//
//	journal := kubejournal.ConfigMap{
//		Client: client, Namespace: object.Namespace, Name: object.Name + "-journal",
//		Owner:  *metav1.NewControllerRef(object, kind),
//	}
//	status := journal.Tick(ctx, pipeline)
//	meta.SetStatusCondition(&object.Status.Conditions, kubejournal.Condition("Upgraded", object.Generation, status))
//
// The management cluster must not be the cluster that the pipeline restarts.
package kubejournal

import (
	"context"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/quorate-go/quorate/upgrade"
)

// ConfigMap is an [upgrade.Journal] stored in a ConfigMap, which the first Save creates.
// A record of more than 128 KiB is compressed into additional ConfigMaps, named NAME-segment-N.
//
// Because the ConfigMaps have an owner reference, `clusterctl move` copies them and the garbage collector deletes them
// with the owner.
type ConfigMap struct {
	Client          kubernetes.Interface
	Namespace, Name string
	// Owner is the object that the run belongs to, with its current UID: see [metav1.NewControllerRef].
	// The object must be in Namespace or cluster-scoped.
	Owner metav1.OwnerReference
	// Finalizer, if set, stays on the journal until [ConfigMap.Tick] or [ConfigMap.WindDown] sees the run end. Use the
	// finalizer that protects the owner during the run. Without it, a foreground deletion of the owner deletes the
	// journal first, and the run can no longer release its locks.
	Finalizer string
}

var (
	_ upgrade.Journal        = ConfigMap{}
	_ upgrade.RevisionLoader = ConfigMap{}
)

// Load implements [upgrade.Journal].
func (j ConfigMap) Load(ctx context.Context) (data []byte, revision string, err error) {
	for previousRevision := ""; ; previousRevision = revision {
		stored, err := j.fetchConfigMap(ctx)
		if err != nil || stored == nil {
			return nil, "", err
		}
		revision = j.formatRevision(stored)
		index, err := j.parseIndex(stored)
		if err == nil {
			data, err = j.readSegments(ctx, index)
		}
		if err == nil {
			tail, _ := getTail(stored)
			return append(data, tail...), revision, nil
		}
		// A concurrent save may have replaced a missing segment. It is corruption only if the journal is unchanged.
		if !apierrors.IsNotFound(err) || revision == previousRevision {
			return nil, "", err
		}
	}
}

// LoadRevision implements [upgrade.RevisionLoader].
func (j ConfigMap) LoadRevision(ctx context.Context) (string, error) {
	stored, err := j.fetchConfigMap(ctx)
	if err != nil || stored == nil {
		return "", err
	}
	return j.formatRevision(stored), nil
}

func (j ConfigMap) configMaps() typedcorev1.ConfigMapInterface {
	return j.Client.CoreV1().ConfigMaps(j.Namespace)
}

// fetchConfigMap returns nil if the ConfigMap does not exist, and fails unless it is a journal of j.Owner.
func (j ConfigMap) fetchConfigMap(ctx context.Context) (*corev1.ConfigMap, error) {
	if err := j.validate(); err != nil {
		return nil, err
	}
	stored, err := j.configMaps().Get(ctx, j.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	if err != nil {
		return nil, j.classifyRequestError(err)
	}
	if _, found := stored.Labels[journalLabel]; !found {
		return nil, j.errorf(upgrade.Invalid, upgrade.ReasonBadInput, "exists, but lacks the journal label %s",
			journalLabel).
			WithHint(renameHint)
	}
	if _, found := getTail(stored); !found {
		return nil, j.newCorruptionError("entry %s is missing", recordKey)
	}
	return stored, j.checkOwner(stored.OwnerReferences)
}

// getTail returns the part of the record that follows the segments, which is all of it if there are none.
func getTail(stored *corev1.ConfigMap) (tail []byte, found bool) {
	if text, found := stored.Data[recordKey]; found {
		return []byte(text), true
	}
	tail, found = stored.BinaryData[recordKey]
	return tail, found
}

// checkOwner accepts a journal that has j.Owner among its owners, or has no owners. `clusterctl move` rewrites the
// reference to the owner's new UID, so an owner with the same name and another UID is an object that was deleted.
func (j ConfigMap) checkOwner(owners []metav1.OwnerReference) error {
	getGroupKind := func(ref metav1.OwnerReference) schema.GroupKind {
		return schema.FromAPIVersionAndKind(ref.APIVersion, ref.Kind).GroupKind()
	}
	for _, ref := range owners {
		switch {
		case ref.UID == j.Owner.UID:
			return nil
		case ref.Name == j.Owner.Name && getGroupKind(ref) == getGroupKind(j.Owner):
			return j.errorf(upgrade.Blocked, upgrade.ReasonJournalMismatch,
				"is owned by an earlier %s %s with UID %s; Owner.UID is %s", ref.Kind, ref.Name, ref.UID, j.Owner.UID).
				WithHint("wait for the garbage collector to delete the journal")
		}
	}
	if len(owners) > 0 {
		return j.errorf(upgrade.Invalid, upgrade.ReasonJournalMismatch, "is owned by %s %s; Owner is %s %s",
			owners[0].Kind, owners[0].Name, j.Owner.Kind, j.Owner.Name).WithHint(renameHint)
	}
	return nil
}

func (j ConfigMap) validate() error {
	invalid := func(format string, args ...any) error {
		return j.errorf(upgrade.Invalid, upgrade.ReasonBadInput, format, args...)
	}
	nameErrors, namespaceErrors := validation.IsDNS1123Subdomain(j.Name), validation.IsDNS1123Label(j.Namespace)
	switch owner := j.Owner; {
	case j.Client == nil:
		return invalid("ConfigMap.Client is required")
	case nameErrors != nil:
		return invalid("ConfigMap.Name %q is invalid: %s", j.Name, strings.Join(nameErrors, "; "))
	case namespaceErrors != nil:
		return invalid("ConfigMap.Namespace %q is invalid: %s", j.Namespace, strings.Join(namespaceErrors, "; "))
	case owner.APIVersion == "" || owner.Kind == "" || owner.Name == "" || owner.UID == "":
		return invalid("ConfigMap.Owner requires APIVersion, Kind, Name and UID, got %q, %q, %q and %q",
			owner.APIVersion, owner.Kind, owner.Name, owner.UID)
	case j.Finalizer != "" && (!strings.Contains(j.Finalizer, "/") || validation.IsQualifiedName(j.Finalizer) != nil):
		return invalid("ConfigMap.Finalizer must be a domain-qualified name such as example.com/upgrade, got %q",
			j.Finalizer)
	}
	return nil
}

const renameHint = "set ConfigMap.Name to another name"

// errorf returns an error whose subject is the ConfigMap, with NotApplied set.
func (j ConfigMap) errorf(class upgrade.Class, reason upgrade.Reason, format string, args ...any) *upgrade.Error {
	return upgrade.Errorf(class, reason, format, args...).On("ConfigMap " + j.Namespace + "/" + j.Name).Unapplied()
}

func (j ConfigMap) newCorruptionError(format string, args ...any) error {
	return j.errorf(upgrade.NeedsOperator, upgrade.ReasonJournalDamaged, format, args...).
		WithHint("check the state of the cluster before you delete the journal")
}

// classifyRequestError wraps the error of an API request, which may have been applied regardless. It returns nil for nil.
func (j ConfigMap) classifyRequestError(err error) error {
	if err == nil {
		return nil
	}
	e := j.errorf(upgrade.Transient, upgrade.ReasonJournalUnavailable, "%w", err)
	e.NotApplied = false
	if apierrors.IsForbidden(err) {
		e.Class, e.Hint = upgrade.Blocked, "grant get, create, update, patch and delete on ConfigMaps in the namespace"
	}
	return e
}
