package rotation_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/rotate"
)

const (
	// wildcardConfig encrypts every resource except events. Its directory has another path in the container.
	wildcardConfig = `# Written by hand.
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [events]
  providers: [{identity: {}}]
- resources: ["*.*"]
  providers: [{aescbc: {keys: [{name: old, secret: MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=}]}}]
`
	wildcardConfigPath = "/etc/keys/config.yaml"
	wildcardOldPrefix  = "k8s:enc:aescbc:v1:old:"
	wildcardAPIServer  = `apiServer:
  extraArgs: [{name: encryption-provider-config, value: /keys/config.yaml}]
  extraVolumes: [{name: keys, hostPath: /etc/keys, mountPath: /keys, readOnly: true}]
`
	widgetDefinition = `apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: services.lab.test}
spec:
  group: lab.test
  scope: Namespaced
  names: {kind: Widget, plural: services}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
`
	widget = "{apiVersion: lab.test/v1, kind: Widget, metadata: {name: w, namespace: default}}"
	// denyUpdatePolicy rejects every update of the Secret s-1.
	denyUpdatePolicy = `apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: frozen}
spec:
  matchConstraints: {resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [secrets], resourceNames: [s-1]}]}
  validations: [{expression: "false", message: the Secret is frozen}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: frozen}
spec: {policyName: frozen, validationActions: [Deny]}
`
)

func (c keyCluster) applyManifest(t *testing.T, text string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "manifest.yaml")
	testutil.NoError(t, os.WriteFile(path, []byte("---\n"+text), 0o600))
	c.Kubectl(t, "apply", "-f", path)
}

func startWildcardCluster(t *testing.T) keyCluster {
	c := keyCluster{lab.Start(t, lab.Options{
		ClusterConfiguration: fastKeysConfig + wildcardAPIServer, Files: map[string]string{wildcardConfigPath: wildcardConfig},
	})}
	c.createSecrets(t, 5)
	c.applyManifest(t, widgetDefinition)
	c.Kubectl(t, "wait", "--for=condition=Established", "crd/services.lab.test")
	c.applyManifest(t, widget)
	return c
}

// expectStoredPrefix checks one resource for each form of key in etcd.
func (c keyCluster) expectStoredPrefix(t *testing.T, expected string) {
	t.Helper()
	for _, keyPrefix := range []string{"secrets/", "minions/", "services/specs/", "lab.test/services/", "apiextensions.k8s.io/", "clusterroles/"} {
		testutil.ExpectEqual(t, "the stored "+keyPrefix, expected, c.readStoredPrefix(t, keyPrefix))
	}
}

// TestEncryptionKey_AllResources_Long reverts a failed rotation of an existing key, and then completes another.
func TestEncryptionKey_AllResources_Long(t *testing.T) {
	c := startWildcardCluster(t)
	n, restoreOldValue := c.Node("cp1"), c.copyStoredValue(t, "secrets/default/s-0")

	n.WriteFile(t, wildcardConfigPath, strings.ReplaceAll(wildcardConfig, "name: old", "name: other"))
	c.expectRefusal(t, encryptionKey, rotate.Start, upgrade.ReasonBadInput, "has loaded another configuration")
	n.WriteFile(t, wildcardConfigPath, wildcardConfig)

	c.applyManifest(t, denyUpdatePolicy)
	if err := c.runPhase(t, encryptionKey, rotate.Start); !errors.Is(err, rotate.ReasonCredentialInUse) ||
		!strings.Contains(err.Error(), "the Secret is frozen") {
		t.Errorf("got %v, expected the policy's message", err)
	}
	c.expectRefusal(t, encryptionKey, rotate.Complete, upgrade.ReasonRotationInProgress, "starting")
	c.runWithCrashes(t, encryptionKey, rotate.Revert)
	c.expectStoredPrefix(t, wildcardOldPrefix)
	testutil.ExpectEqual(t, "the file after Revert", wildcardConfig, n.ReadFile(t, wildcardConfigPath))
	c.waitForAPI(t)
	c.Kubectl(t, "delete", "validatingadmissionpolicybinding", "frozen")

	c.runWithCrashes(t, encryptionKey, rotate.Start)
	newPrefix := c.readStoredPrefix(t, "secrets/")
	if !strings.HasPrefix(newPrefix, "k8s:enc:aescbc:v1:quorate-") {
		t.Errorf("the Secrets are stored as %s", newPrefix)
	}
	restoreOldValue()
	c.expectRefusal(t, encryptionKey, rotate.Complete, rotate.ReasonCredentialInUse, "secrets/default/s-0")
	testutil.NoError(t, c.runPhase(t, encryptionKey, rotate.Start))
	testutil.NoError(t, c.runPhase(t, encryptionKey, rotate.Complete))
	c.expectStoredPrefix(t, newPrefix)
	c.expectSecrets(t, 5)
	archive := n.ReadFile(t, wildcardConfigPath+".archive-"+strings.Split(newPrefix, ":")[4])
	if !strings.Contains(archive, "name: old") || !strings.Contains(archive, "name: quorate-") {
		t.Error("the archive does not have both keys")
	}

	restoreOldValue()
	if _, err := c.Client().CoreV1().Secrets("default").Get(t.Context(), "s-0", metav1.GetOptions{}); !apierrors.IsInternalError(err) {
		t.Errorf("reading a value of the old key: got %v, expected an internal error", err)
	}
}

// readCPUSeconds returns the CPU time of this process.
func readCPUSeconds(b *testing.B) float64 {
	var usage syscall.Rusage
	testutil.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}

// BenchmarkReencrypt re-encrypts 10,000 Secrets on one node: to a new key in a rotation, and back with kubectl.
// Each starts with all Secrets stale. The rotation's time includes the scans before and after.
func BenchmarkReencrypt(b *testing.B) {
	const secretCount = 10_000
	c := keyCluster{lab.Start(b, lab.Options{
		ClusterConfiguration: fastKeysConfig + wildcardAPIServer, Releases: []string{lab.Old},
		Files: map[string]string{wildcardConfigPath: strings.ReplaceAll(wildcardConfig, `"*.*"`, "secrets")},
	})}
	c.createSecrets(b, secretCount)
	// runUntilRewrite runs phase up to the step that re-encrypts, when the apiserver already writes with the other key.
	runUntilRewrite := func(phase rotate.Phase) (remaining []upgrade.Step) {
		steps := c.newSteps(encryptionKey, phase)
		index := slices.IndexFunc(steps, func(step upgrade.Step) bool { return step.Name() == "re-encrypt the stored objects" })
		testutil.NoError(b, upgrade.Run(b.Context(), steps[:index]...))
		c.expectSecrets(b, secretCount)
		return steps[index : index+1]
	}
	measure := func(rewrite func()) float64 {
		oldPrefix, start := c.readStoredPrefix(b, "secrets/"), time.Now()
		rewrite()
		seconds := time.Since(start).Seconds()
		if c.readStoredPrefix(b, "secrets/") == oldPrefix {
			b.Fatal("the Secrets were not re-encrypted")
		}
		return seconds
	}
	rewriteStep := runUntilRewrite(rotate.Start)
	ours := measure(func() {
		cpuBefore := readCPUSeconds(b)
		testutil.NoError(b, upgrade.Run(b.Context(), rewriteStep...))
		b.ReportMetric(readCPUSeconds(b)-cpuBefore, "runner-cpu-s")
	})
	runUntilRewrite(rotate.Revert)
	peer := measure(func() {
		c.Node("cp1").Run(b, "env", "KUBECONFIG=/etc/kubernetes/admin.conf", "kubectl="+lab.Binary(b, lab.Old, "kubectl"), "sh", "-c",
			"$kubectl get secrets --all-namespaces -o json | $kubectl replace -f - >/dev/null")
	})
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(secretCount/ours, "quorate-per-s")
	b.ReportMetric(secretCount/peer, "kubectl-per-s")
	b.ReportMetric(peer/ours, "x-faster")
}
