package main

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/quorate-go/quorate/upgrade"
)

var replacementKind = schema.GroupVersionKind{Group: "example.quorate.io", Version: "v1", Kind: "Replacement"}

// Replacement is a placeholder for a provider's own API type. install.yaml documents its fields.
type Replacement struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Cluster string `json:"cluster"`
		Old     string `json:"old"`
		New     string `json:"new,omitempty"`
		PeerURL string `json:"peerURL,omitempty"`
		Paused  bool   `json:"paused,omitempty"`
		// PauseAfterStep pauses the run between two steps. The run keeps the cluster lock.
		PauseAfterStep bool `json:"pauseAfterStep,omitempty"`
	} `json:"spec"`
	Status struct {
		Phase      upgrade.Phase      `json:"phase,omitempty"`
		Conditions []metav1.Condition `json:"conditions,omitempty"`
	} `json:"status"`
}

// ReplacementList is a list of Replacements.
type ReplacementList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []Replacement `json:"items"`
}

func (r *Replacement) clone() *Replacement {
	out := *r
	out.ObjectMeta, out.Status.Conditions = *r.DeepCopy(), slices.Clone(r.Status.Conditions)
	return &out
}

// DeepCopyObject implements [runtime.Object].
func (r *Replacement) DeepCopyObject() runtime.Object { return r.clone() }

// DeepCopyObject implements [runtime.Object].
func (l *ReplacementList) DeepCopyObject() runtime.Object {
	out := &ReplacementList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for i := range l.Items {
		out.Items = append(out.Items, *l.Items[i].clone())
	}
	return out
}

func newScheme() *runtime.Scheme {
	s := runtime.NewScheme()
	s.AddKnownTypes(replacementKind.GroupVersion(), &Replacement{}, &ReplacementList{})
	metav1.AddToGroupVersion(s, replacementKind.GroupVersion())
	return s
}
