package diagnose

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"path"
	"regexp"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"
)

// kubeletPatchPattern matches kubeadm's patch files for the kubelet. Its group is the patch type.
var kubeletPatchPattern = regexp.MustCompile(`^kubeletconfiguration[^.+]*(?:\+(json|merge|strategic))?.*\.(?:json|yaml)$`)

// applyPatches applies each of patches to base, and returns the result. A file
// that is not named as one of kubeadm's patches is merged, as a drop-in is.
func applyPatches(base document, patches ...document) (config kubeletConfig, err error) {
	current, err := yaml.YAMLToJSON(base.data)
	if err != nil {
		return config, fmt.Errorf("%s: %w", base.name, err)
	}
	if string(current) == "null" {
		current = []byte("{}")
	}
	for _, patch := range patches {
		if current, err = applyPatchFile(current, patch); err != nil {
			return config, fmt.Errorf("%s: %w", patch.name, err)
		}
	}
	err = yaml.Unmarshal(current, &config)
	return config, err
}

// applyPatchFile applies each YAML document of file to the JSON text current.
func applyPatchFile(current []byte, file document) ([]byte, error) {
	patchType := "merge"
	if match := kubeletPatchPattern.FindStringSubmatch(path.Base(file.name)); match != nil {
		patchType = match[1]
	}
	reader := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(file.data)))
	for {
		text, err := reader.Read()
		if errors.Is(err, io.EOF) {
			return current, nil
		}
		if err != nil {
			return nil, err
		}
		patch, err := yaml.YAMLToJSON(text)
		if err == nil && string(patch) != "null" {
			current, err = applyPatch(current, patch, patchType)
		}
		if err != nil {
			return nil, err
		}
	}
}

func applyPatch(current, patch []byte, patchType string) (result []byte, err error) {
	// json-patch v4 panics on some null or missing values, and the input is a user's file.
	defer func() {
		if recover() != nil {
			result, err = nil, errors.New("the patch is malformed")
		}
	}()
	switch patchType {
	case "json":
		operations, err := jsonpatch.DecodePatch(patch)
		if err != nil {
			return nil, err
		}
		return operations.Apply(current)
	case "merge":
		return jsonpatch.MergePatch(current, patch)
	}
	return strategicpatch.StrategicMergePatchUsingLookupPatchMeta(current, patch, schemaWithoutMergeKeys{})
}

type patchSchema = strategicpatch.LookupPatchMeta

// schemaWithoutMergeKeys is the patch metadata used instead of KubeletConfiguration's Go type. It
// merges every map and replaces every list, which is exact for the fields of kubeletConfig.
type schemaWithoutMergeKeys struct{}

func (schemaWithoutMergeKeys) Name() string { return "KubeletConfiguration" }

func (s schemaWithoutMergeKeys) LookupPatchMetadataForStruct(string) (patchSchema, strategicpatch.PatchMeta, error) {
	return s, strategicpatch.PatchMeta{}, nil
}

func (s schemaWithoutMergeKeys) LookupPatchMetadataForSlice(string) (patchSchema, strategicpatch.PatchMeta, error) {
	return s, strategicpatch.PatchMeta{}, nil
}
