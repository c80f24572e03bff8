package rotate

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const (
	encryptionFlag = "encryption-provider-config"
	// loadedConfigMetric has the digest of the file that an apiserver has loaded. Kubernetes before 1.34 lacks it.
	loadedConfigMetric = "apiserver_encryption_config_controller_last_config_info"
	// encryptionKeySize is valid for every provider that has local keys.
	encryptionKeySize = 32
)

func newEncryptionProcedure() procedure {
	return procedure{
		credentials: []Credential{EncryptionKey},
		check:       checkEncryption, generate: generateEncryptionRecord, newChecks: newEncryptionChecks, newSteps: newEncryptionSteps,
	}
}

// getFirstConfigPath returns the file for a cluster that had no encryption. kubeadm mounts its directory at the same path.
func (n keyNode) getFirstConfigPath() string { return path.Join(n.CertificatesDir, firstConfigFile) }

// readEncryptionFile returns the apiserver's configuration. Without the flag, it returns the file at
// getFirstConfigPath, whose content is nil if it does not exist.
func (n keyNode) readEncryptionFile(ctx context.Context) (file keyFile, err error) {
	if n.getFlag(skew.APIServer, encryptionFlag) != "" {
		return n.readFlagFile(ctx, skew.APIServer, encryptionFlag)
	}
	file = keyFile{host: n.Host, path: n.getFirstConfigPath()}
	file.content, err = readOptionalFile(ctx, n.Host, file.path)
	return file, err
}

// hasLoaded reports whether the running apiserver has loaded content. isKnown is false if it reports no configuration.
func (n keyNode) hasLoaded(ctx context.Context, content []byte) (isLoaded, isKnown bool, err error) {
	sample, err := n.fetchMetric(ctx, loadedConfigMetric)
	return strings.Contains(sample, fmt.Sprintf(`"sha256:%x"`, sha256.Sum256(content))), sample != "", err
}

// loadActiveConfig returns the configuration with which the node's apiserver runs, or nil if it has none.
func loadActiveConfig(ctx context.Context, m kubeadm.Machine) ([]byte, error) {
	n, err := observeKeyNode(ctx, m)
	if err != nil {
		return nil, err
	}
	file, err := n.readEncryptionFile(ctx)
	if err != nil {
		return nil, err
	}
	isLoaded, isKnown, err := n.hasLoaded(ctx, file.content)
	_, parseErr := parseEncryptionConfig(file.content)
	switch hasFlag := n.getFlag(skew.APIServer, encryptionFlag) != ""; {
	case err != nil:
		return nil, err
	case !hasFlag && file.content != nil:
		return nil, upgrade.BadInput("the file exists, but the apiserver has no --%s", encryptionFlag).On(file.path).
			WithHint("add the flag if the file has encrypted any data, or else move the file away")
	case hasFlag && parseErr != nil:
		return nil, upgrade.BadInput("%w", parseErr).On(file.path)
	case isKnown && !isLoaded:
		return nil, upgrade.BadInput("the running apiserver has loaded another configuration than this file").On(file.path).
			WithHint("restore the file, or restart the apiserver")
	}
	return file.content, nil
}

// checkEncryption rejects a new rotation unless all apiservers have the same configuration, with a key to replace.
func checkEncryption(ctx context.Context, r Rotation, _ Credential, isNew bool) error {
	if !isNew {
		return nil
	}
	first := r.ControlPlanes[0]
	firstText, err := loadActiveConfig(ctx, first)
	if err != nil {
		return fmt.Errorf("%s: %w", first.Name, err)
	}
	plan := encryptionPlan{oldText: firstText}
	err = forEachMachine(r.ControlPlanes[1:], func(m kubeadm.Machine) error {
		text, err := loadActiveConfig(ctx, m)
		if stage, isKnown := plan.findStage(text); err == nil && !bytes.Equal(text, firstText) && (!isKnown || stage != stageOldOnly) {
			return upgrade.BadInput("the encryption configuration differs from that of %s", first.Name).
				WithHint("give all apiservers the same file, with the keys of both, first")
		}
		return err
	})
	switch {
	case err != nil:
		return err
	case plan.isFirstTime():
		err = r.checkEncryptionUnrecorded(ctx)
	case len(plan.listWritePrefixes(stageOldOnly)) == 0:
		err = upgrade.Invalidf(ReasonNotRotatable, "the encryption configuration has no key to rotate: the first provider of each rule is kms or identity").
			WithHint("rotate the key of a kms provider in its key management service")
	}
	if err != nil {
		return err
	}
	_, err = r.openStore(ctx, plan)
	return err
}

func generateEncryptionRecord(ctx context.Context, r Rotation, _ Credential) (map[string]string, error) {
	text, err := loadActiveConfig(ctx, r.ControlPlanes[0])
	secret := make([]byte, encryptionKeySize)
	_, _ = rand.Read(secret) // It never returns an error.
	return map[string]string{
		oldConfigField: string(text), keyNameField: keyNamePrefix + strings.ToLower(rand.Text()[:8]),
		keySecretField: base64.StdEncoding.EncodeToString(secret),
	}, err
}

func (r Rotation) loadEncryptionPlan(ctx context.Context) (encryptionPlan, error) {
	record, err := r.loadRecord(ctx, EncryptionKey)
	return newEncryptionPlan(record.Data), err
}

// newEncryptionChecks returns the proof that Complete needs: nothing writes with the old key, and no value has it.
func newEncryptionChecks(r Rotation) []upgrade.Step {
	if r.Phase != Complete {
		return nil
	}
	return []upgrade.Step{newVerifyStep(verifyScanStepName, func(ctx context.Context) error {
		plan, err := r.loadEncryptionPlan(ctx)
		if err != nil {
			return err
		}
		const hint = "run the phase start again"
		err = forEachMachine(r.ControlPlanes, func(m kubeadm.Machine) error {
			text, err := loadActiveConfig(ctx, m)
			if stage, _ := plan.findStage(text); err == nil && stage != stageNewWrites {
				return upgrade.Errorf(upgrade.Failed, ReasonCredentialInUse, "the apiserver does not have the configuration "+
					"that the phase start installed").WithHint(hint)
			}
			return err
		})
		if err != nil {
			return err
		}
		stale, err := r.scanStaleValues(ctx, plan)
		if err == nil && len(stale.keys) > 0 {
			return upgrade.Errorf(upgrade.Failed, ReasonCredentialInUse, "these values are not encrypted with the new key: %s", stale).
				WithHint(hint)
		}
		return err
	})}
}

func newEncryptionSteps(r Rotation) []upgrade.Step {
	switch r.Phase {
	case Complete:
		return slices.Concat([]upgrade.Step{r.newArchiveStep()}, r.newStageSteps(newOnlyPassName, stageNewOnly))
	case Revert:
		return slices.Concat(
			r.newStageSteps(oldWritesPassName, stageNewReads), []upgrade.Step{r.newRewriteStep(), r.newArchiveStep()},
			r.newStageSteps(oldOnlyPassName, stageOldOnly), r.newDisableEncryptionSteps(),
		)
	}
	return slices.Concat(
		r.newStageSteps(newReadsPassName, stageNewReads), []upgrade.Step{r.newRecordFlagStep()},
		r.newStageSteps(newWritesPassName, stageNewWrites), []upgrade.Step{r.newRewriteStep()},
	)
}

// newStageSteps returns the steps that advance the file of every node to stage, and restart the apiservers with it.
func (r Rotation) newStageSteps(name string, stage encryptionStage) []upgrade.Step {
	write := r.newKeyFileStep(stageStepPrefix+name, EncryptionKey,
		func(ctx context.Context, n keyNode, data map[string]string) ([]change, error) {
			return r.listStageChanges(ctx, n, newEncryptionPlan(data), stage)
		})
	return append([]upgrade.Step{write}, r.newAPIServerPass(name, func(m kubeadm.Machine) kubeadm.Restart {
		// observe reports whether the apiserver has loaded the file. isKnown is false if only a restart can ensure that.
		observe := func(ctx context.Context) (isLoaded, isKnown bool, err error) {
			n, err := observeKeyNode(ctx, m)
			if err != nil || n.getFlag(skew.APIServer, encryptionFlag) == "" {
				return r.Phase == Revert, true, err
			}
			file, err := n.readEncryptionFile(ctx)
			if err != nil {
				return false, false, err
			}
			return n.hasLoaded(ctx, file.content)
		}
		return kubeadm.Restart{
			Edit: r.newFlagEdit(m, stage),
			Skip: func(ctx context.Context, _ skew.Component) (bool, error) {
				isLoaded, _, err := observe(ctx)
				return isLoaded, err
			},
			Check: func(ctx context.Context, _ skew.Component) error {
				if isLoaded, isKnown, err := observe(ctx); isLoaded || !isKnown || err != nil {
					return err
				}
				return errors.New("the apiserver has not loaded the changed encryption configuration")
			},
		}
	})...)
}

// listStageChanges returns the write of the node's file, unless an earlier run has already taken it to stage or beyond.
func (r Rotation) listStageChanges(ctx context.Context, n keyNode, plan encryptionPlan, stage encryptionStage) ([]change, error) {
	file, readErr := n.readEncryptionFile(ctx)
	content, err := plan.formatConfig(stage)
	if err := cmp.Or(readErr, err); err != nil {
		return nil, err
	}
	if file.content == nil && plan.isFirstTime() {
		if r.Phase == Revert {
			return nil, nil
		}
		// The apiserver can run as another user than root, who then owns its other keys.
		return []change{{file.path, func(ctx context.Context) error {
			return pki.CreateLike(ctx, n.Host, file.path, content, path.Join(n.CertificatesDir, "apiserver.key"))
		}}}, nil
	}
	current, isKnown := plan.findStage(file.content)
	switch {
	case !isKnown:
		return nil, upgrade.BadInput("the file was changed during the rotation").On(file.path).
			WithHint("undo that change, or copy the file from another control-plane node")
	case current == stage || (current > stage) != (r.Phase == Revert):
		return nil, nil
	}
	return file.listChanges(content), nil
}

// newArchiveStep returns the step that saves a configuration with both keys, without which earlier backups are unreadable.
func (r Rotation) newArchiveStep() upgrade.Step {
	return r.newKeyFileStep(archiveStepName, EncryptionKey,
		func(ctx context.Context, n keyNode, data map[string]string) ([]change, error) {
			file, readErr := n.readEncryptionFile(ctx)
			content, err := newEncryptionPlan(data).formatConfig(stageNewWrites)
			if err := cmp.Or(readErr, err); err != nil {
				return nil, err
			}
			archivePath := file.path + archiveInfix + data[keyNameField]
			if _, err := n.Host.Stat(ctx, archivePath); !errors.Is(err, fs.ErrNotExist) {
				return nil, err
			}
			return []change{{archivePath, func(ctx context.Context) error {
				return n.Host.WriteFile(ctx, archivePath, bytes.NewReader(content), host.WriteOptions{})
			}}}, nil
		})
}
