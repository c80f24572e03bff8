package rotate

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/textutil/textfile"
)

const (
	identityProvider = "identity"
	// firstProvider encrypts the Secrets of a cluster that had no encryption. Unlike aescbc it is authenticated,
	// and unlike aesgcm it has no limit on the number of writes.
	firstProvider = "secretbox"
)

// encryptionStage is the role of the new key in a configuration. A rotation passes through the stages in order.
type encryptionStage int

const (
	stageOldOnly encryptionStage = iota
	stageNewReads
	stageNewWrites
	stageNewOnly
)

// encryptionConfig is an EncryptionConfiguration.
type encryptionConfig struct {
	APIVersion string           `json:"apiVersion"`
	Kind       string           `json:"kind"`
	Resources  []encryptionRule `json:"resources"`
}

type encryptionRule struct {
	Resources []string `json:"resources"`
	// Providers each have one entry, from the provider's type to its settings. The first provider encrypts.
	Providers []map[string]map[string]any `json:"providers"`
}

func parseEncryptionConfig(text []byte) (config encryptionConfig, err error) {
	// The parser's error could quote a key.
	if yaml.UnmarshalStrict(textfile.Decode(text), &config) != nil || config.Kind != "EncryptionConfiguration" {
		return config, errors.New("the file is not a valid EncryptionConfiguration")
	}
	return config, nil
}

// getWriteKeys returns the type and the keys of the rule's first provider. It returns no keys for identity and kms.
func (rule encryptionRule) getWriteKeys() (providerType string, keys []any) {
	if len(rule.Providers) > 0 {
		for providerType, settings := range rule.Providers[0] {
			if keys, _ := settings["keys"].([]any); len(keys) > 0 {
				return providerType, keys
			}
		}
	}
	return "", nil
}

// formatStoredPrefix returns the bytes with which each value starts that key has encrypted.
func formatStoredPrefix(providerType string, key any) string {
	fields, _ := key.(map[string]any)
	return fmt.Sprintf("k8s:enc:%s:v1:%v:", providerType, fields["name"])
}

// encryptionPlan derives the configuration of each stage from the data of a record.
type encryptionPlan struct {
	// oldText is empty if the cluster had no encryption.
	oldText []byte
	newKey  map[string]any
}

func newEncryptionPlan(data map[string]string) encryptionPlan {
	return encryptionPlan{[]byte(data[oldConfigField]), map[string]any{"name": data[keyNameField], "secret": data[keySecretField]}}
}

func (p encryptionPlan) isFirstTime() bool { return len(p.oldText) == 0 }

// orderByStage returns the old and the new entry of a list of keys or providers, as far as stage has them.
func orderByStage[T any](stage encryptionStage, oldEntry, newEntry T) []T {
	return [][]T{
		stageOldOnly: {oldEntry}, stageNewReads: {oldEntry, newEntry}, stageNewWrites: {newEntry, oldEntry}, stageNewOnly: {newEntry},
	}[stage]
}

// buildConfig returns the configuration of stage. In each rule it replaces the key that encrypts, and keeps all others.
func (p encryptionPlan) buildConfig(stage encryptionStage) encryptionConfig {
	if p.isFirstTime() {
		providers := orderByStage(stage,
			map[string]map[string]any{identityProvider: {}}, map[string]map[string]any{firstProvider: {"keys": []any{p.newKey}}})
		return encryptionConfig{
			APIVersion: "apiserver.config.k8s.io/v1", Kind: "EncryptionConfiguration",
			Resources: []encryptionRule{{Resources: []string{"secrets"}, Providers: providers}},
		}
	}
	config, _ := parseEncryptionConfig(p.oldText) // It was parsed before it was recorded.
	for _, rule := range config.Resources {
		if providerType, keys := rule.getWriteKeys(); len(keys) > 0 {
			rule.Providers[0][providerType]["keys"] = append(orderByStage(stage, keys[0], any(p.newKey)), keys[1:]...)
		}
	}
	return config
}

// formatConfig returns the file of stage. That of stageOldOnly is the original one, with its comments.
func (p encryptionPlan) formatConfig(stage encryptionStage) ([]byte, error) {
	if stage == stageOldOnly && !p.isFirstTime() {
		return p.oldText, nil
	}
	return yaml.Marshal(p.buildConfig(stage))
}

// findStage returns the stage of a node's file, or false if someone else has changed the file.
func (p encryptionPlan) findStage(text []byte) (encryptionStage, bool) {
	config, err := parseEncryptionConfig(text)
	for stage := stageOldOnly; err == nil && stage <= stageNewOnly; stage++ {
		if reflect.DeepEqual(config, p.buildConfig(stage)) {
			return stage, true
		}
	}
	return 0, false
}

// listWritePrefixes returns the prefixes of the values that an apiserver at stage encrypts with a local key.
func (p encryptionPlan) listWritePrefixes(stage encryptionStage) (prefixes []string) {
	for _, rule := range p.buildConfig(stage).Resources {
		if providerType, keys := rule.getWriteKeys(); len(keys) > 0 {
			prefixes = append(prefixes, formatStoredPrefix(providerType, keys[0]))
		}
	}
	return prefixes
}

// coversOnlySecrets reports whether no other resource can be encrypted.
func (p encryptionPlan) coversOnlySecrets() bool {
	return !slices.ContainsFunc(p.buildConfig(stageOldOnly).Resources, func(rule encryptionRule) bool {
		return !slices.Equal(rule.Resources, []string{"secrets"})
	})
}

// findSecretsPrefix returns the prefix with which an apiserver at stage stores Secrets, or "" if it uses no local key.
func (p encryptionPlan) findSecretsPrefix(stage encryptionStage) string {
	// The apiserver rejects a wildcard that precedes a more specific rule, so the first match applies.
	for _, rule := range p.buildConfig(stage).Resources {
		if slices.ContainsFunc(rule.Resources, func(name string) bool { return name == "secrets" || name == "*." || name == "*.*" }) {
			if providerType, keys := rule.getWriteKeys(); len(keys) > 0 {
				return formatStoredPrefix(providerType, keys[0])
			}
			break
		}
	}
	return ""
}
