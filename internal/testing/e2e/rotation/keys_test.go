package rotation_test

import (
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/rotate"
)

// TestKeys_CompleteWithCrashes_Long rotates the service-account key and encrypts for the first time.
func TestKeys_CompleteWithCrashes_Long(t *testing.T) {
	c := keyCluster{lab.Start(t, lab.Options{ClusterConfiguration: fastKeysConfig})}
	oldToken := c.createToken(t)
	c.createSecrets(t, 300)
	unusedToken := c.createTokenSecret(t, "unused")
	c.startPodWithToken(t)

	c.runWithCrashes(t, bothKeys, rotate.Start)
	newToken := c.createToken(t)
	c.expectToken(t, "the old token after Start", oldToken, true)
	c.runWithCrashes(t, bothKeys, rotate.Complete)

	c.waitForAPI(t)
	c.expectToken(t, "the old token", oldToken, false)
	c.expectToken(t, "the new token", newToken, true)
	c.expectToken(t, "the old token of the unused Secret", unusedToken, false)
	c.expectToken(t, "the new token of the unused Secret", c.readTokenSecret(t, "unused"), true)
	c.expectToken(t, "the pod's token", c.readPodToken(t), true)
	c.expectSecrets(t, 300)
	c.expectNewEncryptionKey(t)
	if strings.Contains(c.Node("cp1").ReadFile(t, firstConfigPath), "identity") {
		t.Error("the apiserver still accepts Secrets in plain text")
	}
	testutil.ExpectEqual(t, "the mode of the file", "600", strings.TrimSpace(c.Node("cp1").Run(t, "stat", "-c", "%a", firstConfigPath)))
	c.AddNode(t, lab.NodeOptions{}).Join(t)
	c.Node("w1").PowerOff(t)
	c.expectRefusal(t, serviceAccountKey, rotate.Start, kubeadm.ReasonPeerDown, "w1")
	c.expectRefusal(t, encryptionKey, rotate.Start, kubeadm.ReasonPeerDown, "w1")
}

// TestKeys_RevertWithCrashes_Long reverts a rotation of the service-account key and a first encryption.
func TestKeys_RevertWithCrashes_Long(t *testing.T) {
	c := keyCluster{lab.Start(t, lab.Options{ClusterConfiguration: fastKeysConfig})}
	n, oldToken := c.Node("cp1"), c.createToken(t)
	c.createSecrets(t, 20)
	c.startPodWithToken(t)
	readState := func() []string {
		return []string{
			n.ReadFile(t, signingKeyPath), n.ReadFile(t, verificationKeysPath),
			c.Kubectl(t, "-n", "kube-system", "get", "configmap", "kubeadm-config", "-o", "jsonpath={.data}"),
		}
	}
	before := readState()

	files := c.snapshotFiles(t)
	plan, err := upgrade.Pipeline{Steps: c.newSteps(bothKeys, rotate.Start)}.Plan(t.Context())
	if t.Log(plan); err != nil || !strings.Contains(plan.String(), "--encryption-provider-config") {
		t.Errorf("the plan has the error %v, or does not show the new flag", err)
	}
	testutil.ExpectEqual(t, "the files after the plan", files, c.snapshotFiles(t))

	testutil.NoError(t, c.runPhase(t, bothKeys, rotate.Start))
	newToken := c.createToken(t)
	c.createTokenSecret(t, "during")
	c.runWithCrashes(t, bothKeys, rotate.Revert)

	c.waitForAPI(t)
	c.expectToken(t, "the old token", oldToken, true)
	c.expectToken(t, "the new token", newToken, false)
	c.expectToken(t, "the token of a Secret from during the rotation", c.readTokenSecret(t, "during"), true)
	c.expectToken(t, "the pod's token", c.readPodToken(t), true)
	c.expectSecrets(t, 20)
	testutil.ExpectEqual(t, "the stored Secrets", "plain", c.readStoredPrefix(t, "secrets/"))
	testutil.ExpectEqual(t, "the keys and kubeadm-config", before, readState())
	if c.hasFile(t, firstConfigPath) || strings.Contains(n.ReadFile(t, "/etc/kubernetes/manifests/kube-apiserver.yaml"), "encryption") {
		t.Error("the node still has the encryption configuration or its flag")
	}
}
