package rotate

import (
	"context"

	"encoding/json"
	"errors"
	"fmt"
	"slices"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const (
	verificationKeysFlag     = "service-account-key-file"
	signingKeyFlag           = "service-account-signing-key-file"
	controllerSigningKeyFlag = "service-account-private-key-file"
	// probeAudience makes the token of a probe useless for any request.
	probeAudience = "quorate.invalid"
)

func newServiceAccountProcedure() procedure {
	return procedure{
		credentials: []Credential{ServiceAccountKey}, check: checkServiceAccountFiles, generate: generateServiceAccountRecord,
		newChecks: newServiceAccountChecks, newSteps: newServiceAccountSteps,
	}
}

// signingFiles are the files of one node that hold the service-account key.
type signingFiles struct{ verificationKeys, signingKey, controllerSigningKey keyFile }

func (n keyNode) readSigningFiles(ctx context.Context) (files signingFiles, err error) {
	var errs [3]error
	files.verificationKeys, errs[0] = n.readFlagFile(ctx, skew.APIServer, verificationKeysFlag)
	files.signingKey, errs[1] = n.readFlagFile(ctx, skew.APIServer, signingKeyFlag)
	files.controllerSigningKey, errs[2] = n.readFlagFile(ctx, skew.ControllerManager, controllerSigningKeyFlag)
	return files, errors.Join(errs[:]...)
}

// loadSigningKey returns the key with which the node signs tokens. It rejects files that disagree with each other.
func loadSigningKey(ctx context.Context, m kubeadm.Machine) (signingKey, error) {
	n, err := observeKeyNode(ctx, m)
	if err != nil {
		return signingKey{}, err
	}
	files, err := n.readSigningFiles(ctx)
	if err != nil {
		return signingKey{}, err
	}
	key, err := parseSigningKey(files.signingKey.content)
	controllerKey, _ := parseSigningKey(files.controllerSigningKey.content)
	switch {
	case err != nil:
		return key, upgrade.BadInput("%w", err).On(files.signingKey.path)
	case files.verificationKeys.path == files.signingKey.path:
		return key, upgrade.BadInput("--%s and --%s must name different files", verificationKeysFlag, signingKeyFlag).On(files.signingKey.path)
	case !key.isListedIn(files.verificationKeys.content):
		return key, upgrade.BadInput("the file lacks the public key of %s", files.signingKey.path).On(files.verificationKeys.path)
	case controllerKey.id != key.id:
		return key, upgrade.BadInput("the key differs from that in %s", files.signingKey.path).On(files.controllerSigningKey.path)
	}
	return key, n.checkSigningKey(ctx, key)
}

// checkServiceAccountFiles rejects a new rotation unless all nodes sign with the same key.
func checkServiceAccountFiles(ctx context.Context, r Rotation, _ Credential, isNew bool) error {
	if !isNew {
		return nil
	}
	first, err := loadSigningKey(ctx, r.ControlPlanes[0])
	if err != nil {
		return fmt.Errorf("%s: %w", r.ControlPlanes[0].Name, err)
	}
	return forEachMachine(r.ControlPlanes[1:], func(m kubeadm.Machine) error {
		key, err := loadSigningKey(ctx, m)
		if err == nil && key.id != first.id {
			return upgrade.BadInput("the service-account key has ID %s, but that of %s has ID %s", key.id, r.ControlPlanes[0].Name, first.id).
				WithHint("give all control-plane nodes the same key first")
		}
		return err
	})
}

func generateServiceAccountRecord(ctx context.Context, r Rotation, _ Credential) (map[string]string, error) {
	old, err := loadSigningKey(ctx, r.ControlPlanes[0])
	if err != nil {
		return nil, err
	}
	successor, err := old.generateSuccessor()
	return map[string]string{oldSigningKeyField: string(old.text), newSigningKeyField: string(successor)}, err
}

// signingKeys are the two keys of a rotation, by their role in the current phase.
type signingKeys struct{ kept, retired signingKey }

func (r Rotation) parseSigningKeys(data map[string]string) (keys signingKeys, err error) {
	var errs [2]error
	keys.kept, errs[0] = parseSigningKey([]byte(data[newSigningKeyField]))
	keys.retired, errs[1] = parseSigningKey([]byte(data[oldSigningKeyField]))
	if r.Phase == Revert {
		keys.kept, keys.retired = keys.retired, keys.kept
	}
	if err := errors.Join(errs[:]...); err != nil {
		return keys, upgrade.BadInput("the record of the rotation of %s is corrupt: %w", ServiceAccountKey, err)
	}
	return keys, nil
}

func (r Rotation) loadSigningKeys(ctx context.Context) (signingKeys, error) {
	record, err := r.loadRecord(ctx, ServiceAccountKey)
	if err != nil {
		return signingKeys{}, err
	}
	return r.parseSigningKeys(record.Data)
}

func newServiceAccountChecks(r Rotation) []upgrade.Step {
	if r.Phase != Complete {
		return nil
	}
	return append([]upgrade.Step{newCheckStep(checkSignersStepName, r.checkSigners)}, r.newTokenProofSteps()...)
}

// checkSigners rejects a node that does not sign with the kept key, such as one whose files were restored.
func (r Rotation) checkSigners(ctx context.Context) error {
	keys, err := r.loadSigningKeys(ctx)
	if err != nil {
		return err
	}
	return forEachMachine(r.ControlPlanes, func(m kubeadm.Machine) error {
		key, err := loadSigningKey(ctx, m)
		if err == nil && key.id != keys.kept.id {
			return upgrade.Invalidf(ReasonCredentialInUse, "the service-account key has ID %s, expected %s", key.id, keys.kept.id).
				WithHint("run the phase Start again")
		}
		return err
	})
}

func newServiceAccountSteps(r Rotation) []upgrade.Step {
	switch r.Phase {
	case Complete:
		return r.newDropSigningKeySteps()
	case Revert:
		return slices.Concat(r.newSwitchSigningKeySteps(), r.newTokenProofSteps(), r.newDropSigningKeySteps())
	}
	write := r.newSigningFileStep(addPublicKeyStepName, func(files signingFiles, keys signingKeys) []change {
		return files.verificationKeys.listChanges(keys.kept.addTo(files.verificationKeys.content))
	})
	if len(r.ControlPlanes) == 1 { // No other apiserver must trust the key first, so one restart loads both files.
		return append([]upgrade.Step{write}, r.newSwitchSigningKeySteps()...)
	}
	restart := r.newSigningPass(trustKeyPassName, func(ctx context.Context, n keyNode, keys signingKeys) (bool, error) {
		return n.isKeyTrusted(ctx, keys.kept)
	})
	return slices.Concat([]upgrade.Step{write}, restart, r.newSwitchSigningKeySteps())
}

// newSwitchSigningKeySteps returns the steps that sign with the kept key, and replace the tokens that components cache.
func (r Rotation) newSwitchSigningKeySteps() []upgrade.Step {
	write := r.newSigningFileStep(replaceSigningKeyStepName, func(files signingFiles, keys signingKeys) []change {
		changes := files.signingKey.listChanges(keys.kept.text)
		if files.controllerSigningKey.path != files.signingKey.path {
			changes = append(changes, files.controllerSigningKey.listChanges(keys.kept.text)...)
		}
		return changes
	})
	restart := r.newSigningPass(signPassName, func(ctx context.Context, n keyNode, keys signingKeys) (bool, error) {
		id, err := n.fetchSigningKeyID(ctx)
		return id == keys.kept.id, err
	})
	// Kubelets and controller-managers cache tokens in memory. They restart only now, when every apiserver issues new ones.
	restartKubelet := func(m kubeadm.Machine) []upgrade.Step { return []upgrade.Step{r.RestartKubeletStep(m)} }
	kubelets := r.PassSteps(kubeadm.Pass{
		Name: podTokensPassName, Online: true, ControlPlane: restartKubelet, Worker: restartKubelet,
	})
	controllers := r.PassSteps(kubeadm.Pass{
		Name: controllerTokensPassName, Online: true, Commit: true, ControlPlane: func(m kubeadm.Machine) []upgrade.Step {
			return r.RestartSteps(m, kubeadm.Restart{Pods: []skew.Component{skew.ControllerManager}})
		},
	})
	return slices.Concat([]upgrade.Step{write}, restart, kubelets, []upgrade.Step{r.newTokenFilesStep()}, controllers,
		[]upgrade.Step{r.newTokenReloadStep()})
}

func (r Rotation) newDropSigningKeySteps() []upgrade.Step {
	write := r.newSigningFileStep(removePublicKeyStepName, func(files signingFiles, keys signingKeys) []change {
		return files.verificationKeys.listChanges(keys.retired.removeFrom(files.verificationKeys.content))
	})
	restart := r.newSigningPass(dropPublicKeyPassName, func(ctx context.Context, n keyNode, keys signingKeys) (bool, error) {
		isTrusted, err := n.isKeyTrusted(ctx, keys.retired)
		return !isTrusted, err
	})
	deleteUpload := newConvergeStep(deleteUploadStepName, r.listUploadChanges) // It would give a new node the retired key.
	return slices.Concat(r.newResignSecretsSteps(), []upgrade.Step{write}, restart, []upgrade.Step{deleteUpload})
}

func (r Rotation) newSigningFileStep(name string, listChanges func(signingFiles, signingKeys) []change) upgrade.Step {
	return r.newKeyFileStep(name, ServiceAccountKey, func(ctx context.Context, n keyNode, data map[string]string) ([]change, error) {
		keys, keysErr := r.parseSigningKeys(data)
		files, err := n.readSigningFiles(ctx)
		if err := errors.Join(keysErr, err); err != nil {
			return nil, err
		}
		return listChanges(files, keys), nil
	})
}

// newSigningPass returns the steps that restart each apiserver for which isLoaded is false, and then require it to be true.
func (r Rotation) newSigningPass(name string, isLoaded func(context.Context, keyNode, signingKeys) (bool, error)) []upgrade.Step {
	return r.newAPIServerPass(name, func(m kubeadm.Machine) kubeadm.Restart {
		observe := func(ctx context.Context, _ skew.Component) (bool, error) {
			record, err := readRecord(ctx, m.Host, ServiceAccountKey)
			if err != nil || record.State == "" { // A plan has no record yet.
				return false, err
			}
			keys, keysErr := r.parseSigningKeys(record.Data)
			n, err := observeKeyNode(ctx, m)
			if err := errors.Join(keysErr, err); err != nil {
				return false, err
			}
			return isLoaded(ctx, n, keys)
		}
		return kubeadm.Restart{Skip: observe, Check: func(ctx context.Context, pod skew.Component) error {
			if isDone, err := observe(ctx, pod); isDone || err != nil {
				return err
			}
			return errors.New("the apiserver has not loaded the changed service-account keys")
		}}
	})
}

// isKeyTrusted reports whether the node's running apiserver verifies tokens with key.
func (n keyNode) isKeyTrusted(ctx context.Context, key signingKey) (bool, error) {
	body, err := n.Client.CoreV1().RESTClient().Get().AbsPath("/openid/v1/jwks").DoRaw(ctx)
	var set struct{ Keys []struct{ Kid string } }
	if err == nil {
		err = json.Unmarshal(body, &set)
	}
	if err != nil {
		return false, fmt.Errorf("read /openid/v1/jwks: %w", err)
	}
	return slices.Contains(set.Keys, struct{ Kid string }{key.id}), nil
}

// fetchSigningKeyID returns the ID of the key with which the node's running apiserver signs. It stores nothing.
func (n keyNode) fetchSigningKeyID(ctx context.Context) (string, error) {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{Audiences: []string{probeAudience}}}
	response, err := n.Client.CoreV1().ServiceAccounts(metav1.NamespaceSystem).CreateToken(ctx, "default", request, metav1.CreateOptions{})
	if err != nil {
		return "", fmt.Errorf("request a token: %w", err)
	}
	return parseTokenKeyID([]byte(response.Status.Token)), nil
}

// checkSigningKey rejects an apiserver that does not sign with key, or that publishes no key set.
func (n keyNode) checkSigningKey(ctx context.Context, key signingKey) error {
	id, err := n.fetchSigningKeyID(ctx)
	if err == nil && id != key.id {
		return upgrade.BadInput("the apiserver signs with key %s, but --%s holds key %s", id, signingKeyFlag, key.id).
			WithHint("restore the file, or restart the apiserver")
	}
	if err == nil {
		_, err = n.isKeyTrusted(ctx, key)
	}
	if apierrors.IsNotFound(err) {
		return upgrade.BadInput("%w", err).WithHint("the apiserver publishes its keys only if --service-account-issuer is an https URL")
	}
	return err
}
