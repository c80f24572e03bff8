package kubeadm

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/internal/textutil/textfile"
	"github.com/quorate-go/quorate/upgrade"
)

const clusterConfigurationKind = "ClusterConfiguration"

var (
	// componentPaths locates each static pod's section in a ClusterConfiguration.
	componentPaths = [][]string{{"apiServer"}, {"controllerManager"}, {"scheduler"}, {"etcd", "local"}}
	// extraFields are the fields of such a section that [Reconfigure] changes.
	extraFields = []string{"extraArgs", "extraVolumes", "extraEnvs"}
)

// parseClusterConfiguration returns the only ClusterConfiguration among the documents of text.
func parseClusterConfiguration(text []byte) (object, error) {
	if len(text) > maxConfigSize {
		return nil, upgrade.BadInput("Reconfigure.Config must have at most %d bytes, got %d", maxConfigSize, len(text))
	}
	documents, err := splitDocuments(textfile.Decode(text))
	if err != nil {
		return nil, upgrade.BadInput("parse Reconfigure.Config: %w", err)
	}
	var cluster object
	for _, document := range documents {
		var fields object
		if err := yaml.Unmarshal(document, &fields); err != nil {
			return nil, upgrade.BadInput("each document of Reconfigure.Config must be a YAML object")
		}
		// The file of "kubeadm init" is accepted. Its InitConfiguration has no effect on a running cluster.
		switch kind := getString(fields, "kind"); {
		case kind == clusterConfigurationKind && cluster == nil:
			cluster = fields
		case kind != "InitConfiguration":
			return nil, upgrade.BadInput("Reconfigure.Config must have one document of kind %s, got another of kind %q",
				clusterConfigurationKind, kind)
		}
	}
	if cluster == nil {
		return nil, upgrade.BadInput("Reconfigure.Config has no document of kind %s", clusterConfigurationKind)
	}
	return cluster, nil
}

// computeDesired returns the ClusterConfiguration that replaces current.
func (c Reconfigure) computeDesired(current object) (object, error) {
	desired := runtime.DeepCopyJSON(current)
	if c.Edit != nil {
		if err := c.Edit(desired); err != nil {
			return nil, upgrade.BadInput("Reconfigure.Edit: %w", err)
		}
		text, err := yaml.Marshal(desired) // Edit may have added values that are not of JSON's types.
		if desired = nil; cmp.Or(err, yaml.Unmarshal(text, &desired)) != nil {
			return nil, upgrade.BadInput("Reconfigure.Edit has set a value that cannot be encoded as JSON")
		}
	} else {
		given, err := parseClusterConfiguration(c.Config)
		if err != nil {
			return nil, err
		}
		overlayFields(desired, given, nil)
	}
	if others := listChangedFields(removeExtraFields(current), removeExtraFields(desired), ""); len(others) > 0 {
		return nil, upgrade.BadInput("only %s can be changed, but these fields differ from kubeadm-config: %s",
			strings.Join(extraFields, ", "), strings.Join(others, ", ")).
			WithHint("check their spelling, and omit them or give them their values in kubeadm-config")
	}
	return desired, nil
}

// overlayFields merges given into target, both of which are at path. A component's section loses the extraFields that
// given lacks.
func overlayFields(target, given object, path []string) {
	if slices.ContainsFunc(componentPaths, func(component []string) bool { return slices.Equal(component, path) }) {
		for _, field := range extraFields {
			delete(target, field)
		}
	}
	for field, value := range given {
		if section := asObject(target[field]); section != nil && (value == nil || asObject(value) != nil) {
			overlayFields(section, asObject(value), append(slices.Clip(path), field))
		} else {
			setField(target, field, value)
		}
	}
}

func removeExtraFields(cluster object) object {
	cluster = runtime.DeepCopyJSON(cluster)
	for _, component := range componentPaths {
		for _, field := range extraFields {
			unstructured.RemoveNestedField(cluster, append(slices.Clip(component), field)...)
		}
	}
	return cluster
}

// listChangedFields returns the dotted paths of the fields that differ. An empty object equals an absent one.
func listChangedFields(from, to object, prefix string) (paths []string) {
	union := object{}
	maps.Copy(union, from)
	maps.Copy(union, to)
	isObjectOrAbsent := func(value any) bool { return value == nil || asObject(value) != nil }
	for _, field := range slices.Sorted(maps.Keys(union)) {
		if isObjectOrAbsent(from[field]) && isObjectOrAbsent(to[field]) {
			paths = append(paths, listChangedFields(asObject(from[field]), asObject(to[field]), prefix+field+".")...)
		} else if !reflect.DeepEqual(from[field], to[field]) {
			paths = append(paths, prefix+field)
		}
	}
	return paths
}

func computeDigest(cluster object) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(formatJSON(cluster))))
}

// Diff returns the change to kubeadm-config as a unified diff, which is empty if there is none. It changes nothing.
// The values of environment variables are hidden. [upgrade.Pipeline.Plan] also shows each manifest's diff.
func (c Reconfigure) Diff(ctx context.Context) (string, error) {
	if err := c.Validate(); err != nil {
		return "", err
	}
	stored, err := c.Rolling.fetchStoredConfig(ctx)
	if err != nil {
		return "", err
	}
	desired, err := c.computeDesired(stored.cluster)
	if err != nil {
		return "", err
	}
	return diffClusterConfigurations(stored.cluster, desired)
}

func diffClusterConfigurations(from, to object) (string, error) {
	from, to = runtime.DeepCopyJSON(from), runtime.DeepCopyJSON(to)
	for _, component := range componentPaths {
		listVariables := func(cluster object) []any {
			variables, _, _ := unstructured.NestedFieldNoCopy(cluster, append(slices.Clip(component), "extraEnvs")...)
			return filterList(variables, func(variable any) bool { return asObject(variable)["value"] != nil })
		}
		oldValues := object{}
		for _, variable := range listVariables(from) {
			oldValues[getEntryName(variable)], asObject(variable)["value"] = asObject(variable)["value"], "(hidden)"
		}
		for _, variable := range listVariables(to) {
			mask := "(hidden)"
			if old, ok := oldValues[getEntryName(variable)]; ok && !reflect.DeepEqual(old, asObject(variable)["value"]) {
				mask = "(hidden, changed)"
			}
			asObject(variable)["value"] = mask
		}
	}
	before, beforeErr := yaml.Marshal(from)
	after, afterErr := yaml.Marshal(to)
	diff := udiff.Unified("kubeadm-config (current)", "kubeadm-config (new)", string(before), string(after))
	return redact.String(diff), errors.Join(beforeErr, afterErr)
}
